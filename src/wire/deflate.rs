//! The optional compression that envelopes and catalogs share: both may consist of nothing but
//! field 15, which holds the real message, deflated.

use std::borrow::Cow;

use miniz_oxide::deflate::core::{
    CompressorOxide, TDEFLFlush, TDEFLStatus, compress, create_comp_flags_from_zip_params,
};
use miniz_oxide::inflate::{TINFLStatus, decompress_to_vec_with_limit};
use prost::Message;

use super::error::Cause;
use super::{MAX_PAYLOAD_BYTES, column_deflate};

/// Below this, deflate's own overhead eats what it saves.
const WORTH_TRYING_BYTES: usize = 96;

#[derive(Message)]
struct Wrapper {
    #[prost(bytes = "vec", tag = "15")]
    deflated: Vec<u8>,
}

/// Keeps the compressor's tables between payloads, and does not make them until they are needed.
#[derive(Default)]
pub struct Deflater(Option<Box<CompressorOxide>>);

impl Deflater {
    /// `plain`, or its deflated wrapper where that is smaller.
    pub fn shrink(&mut self, plain: Vec<u8>) -> Vec<u8> {
        if plain.len() < WORTH_TRYING_BYTES {
            return plain;
        }
        let compressor = self.0.get_or_insert_with(new_compressor);
        compressor.reset();
        let mut deflated = vec![0; plain.len()];
        let (status, _, written) = compress(compressor, &plain, &mut deflated, TDEFLFlush::Finish);
        deflated.truncate(written);
        let wrapper = Wrapper { deflated };
        if status == TDEFLStatus::Done && wrapper.encoded_len() < plain.len() {
            wrapper.encode_to_vec()
        } else {
            plain
        }
    }

    /// Like [`Self::shrink`], but it takes some ten times as long to save a tenth more. `ends` says
    /// where each column of like bytes ends, and the last is the end of `plain`.
    pub fn shrink_columns(&mut self, plain: Vec<u8>, ends: &[usize]) -> Vec<u8> {
        if !(WORTH_TRYING_BYTES..=column_deflate::MAX_BYTES).contains(&plain.len()) {
            return self.shrink(plain);
        }
        let by_column = Wrapper { deflated: column_deflate::deflate(&plain, ends) }.encode_to_vec();
        std::cmp::min_by_key(self.shrink(plain), by_column, Vec::len)
    }
}

/// It is built in 64 KiB of stack, which each call of a function would touch that had this inlined.
#[inline(never)]
fn new_compressor() -> Box<CompressorOxide> {
    let (level, raw_window_bits, default_strategy) = (6, -15, 0);
    let flags = create_comp_flags_from_zip_params(level, raw_window_bits, default_strategy);
    Box::new(CompressorOxide::new(flags))
}

/// The real message of a payload.
pub fn inflate(payload: &[u8]) -> Result<Cow<'_, [u8]>, Cause> {
    Cause::check(payload.len(), MAX_PAYLOAD_BYTES, "bytes")?;
    let wrapper = Wrapper::decode(payload)?;
    if wrapper.deflated.is_empty() {
        return Ok(Cow::Borrowed(payload));
    }
    let plain =
        decompress_to_vec_with_limit(&wrapper.deflated, MAX_PAYLOAD_BYTES).map_err(|error| {
            match error.status {
                TINFLStatus::HasMoreOutput => {
                    Cause::TooLarge { limit: MAX_PAYLOAD_BYTES, what: "bytes when inflated" }
                }
                _ => Cause::malformed("its compressed part is damaged"),
            }
        })?;
    if Wrapper::decode(plain.as_slice())?.deflated.is_empty() {
        Ok(Cow::Owned(plain))
    } else {
        Err(Cause::malformed("it is compressed twice"))
    }
}

//! The [`Format`] of JK's inverter BMS, the PB series, on RS485.
//!
//! A Modbus write of 0 to one of three registers changes nothing, and asks for a record of 300
//! bytes. The record does not name its battery; the write's confirmation after it does. The battery
//! at address 0 is the master: it asks the others, and sends its own records unasked.

use super::format::{Format, Head, Item, Search, agree};
use crate::profile::{Checksum, MODBUS, MessageSpec};

const SYNC: [u8; 4] = [0x55, 0xAA, 0xEB, 0x90];
const RECORD_BYTES: usize = 300;
const KIND_AT: usize = 4;
/// A bit for each cell that is connected, in the record of measurements.
const CELL_MASK_AT: usize = 70;
/// In a payload, the number of cells takes the place of the record's checksum.
const CELLS_AT: usize = RECORD_BYTES - 1;
const MEASUREMENTS: u32 = 2;
/// Each kind of record, and the low byte of the register that asks for it.
const REGISTERS: [(u32, u8); 3] = [(1, 0x1E), (MEASUREMENTS, 0x20), (3, 0x1C)];
const MAX_ADDRESS: u8 = 15;
const REQUEST_BYTES: usize = 11;
const CONFIRMATION_BYTES: usize = 8;
/// A driver that turns round can put a NUL or two between a record and its confirmation.
const MAX_PADDING: usize = 2;
const SUM: Checksum = Checksum::Sum { bytes: 1 };

pub struct JkPb;

/// A Modbus frame for the record `kind`: its request with `data`, and its confirmation without.
fn modbus_frame(address: u8, kind: u32, data: &[u8]) -> Option<Vec<u8>> {
    let &(_, register) = REGISTERS.iter().find(|(known, _)| *known == kind)?;
    let mut frame = [&[address, 0x10, 0x16, register, 0, 1], data].concat();
    frame.extend(MODBUS.checksum(&frame).to_le_bytes());
    Some(frame)
}

/// Whether `bytes` could be the start of a request or a confirmation.
fn may_be_modbus(bytes: &[u8]) -> bool {
    bytes[0] <= MAX_ADDRESS && agree(&bytes[1..], &[0x10, 0x16])
}

fn has_crc(frame: &[u8]) -> bool {
    MODBUS.checksum(frame) == 0
}

fn find_record(search: &mut Search<'_>) -> Option<(Item, usize)> {
    let (record, after) = search.bytes.split_at_checked(RECORD_BYTES)?;
    if SUM.of(&record[..CELLS_AT]) != u128::from(record[CELLS_AT]) {
        return Some((Item::BadChecksum, 1));
    }
    let kind = record[KIND_AT].into();
    for padding in 0..=MAX_PADDING {
        let sent = after.get(padding..padding + CONFIRMATION_BYTES)?;
        let address = sent[0];
        if has_crc(sent) && modbus_frame(address, kind, &[]).is_some_and(|it| it == sent) {
            let mask = record[CELL_MASK_AT..].first_chunk().map_or(0, |&it| u32::from_le_bytes(it));
            search.payload.extend(&record[..CELLS_AT]);
            search.payload.push((u32::BITS - mask.leading_zeros()) as u8);
            let head = Head { address: Some(address), id: Some(kind), sequence: 0 };
            return Some((Item::Frame(head), RECORD_BYTES + padding + CONFIRMATION_BYTES));
        } else if address != 0 {
            break;
        }
    }
    // The last request is no proof of whose it is, since the master's own record follows one too.
    Some((Item::BadChecksum, 1))
}

impl Format for JkPb {
    fn find(&self, search: &mut Search<'_>) -> Option<(Item, usize)> {
        let bytes = search.bytes;
        let is_noise = |bytes: &&[u8]| !agree(bytes, &SYNC) && !may_be_modbus(bytes);
        let noise = (0..bytes.len()).map(|at| &bytes[at..]).take_while(is_noise).count();
        if noise > 0 {
            return Some((Item::Noise, noise));
        } else if agree(bytes, &SYNC) {
            return find_record(search);
        }
        let is_request = has_crc(bytes.get(..REQUEST_BYTES)?) && bytes[4..7] == [0, 1, 2];
        Some(if is_request { (Item::Request, REQUEST_BYTES) } else { (Item::Noise, 1) })
    }

    /// A battery's record. The gateway sends nothing but requests.
    fn build(&self, head: Head, payload: &[u8]) -> Vec<u8> {
        let (kind, mut record) = (head.id.unwrap_or(0), payload.to_vec());
        record.resize(RECORD_BYTES, 0);
        record[..SYNC.len()].copy_from_slice(&SYNC);
        record[KIND_AT] = kind as u8;
        if kind == MEASUREMENTS {
            let mask = (1_u64 << record[CELLS_AT].min(32)) - 1;
            record[CELL_MASK_AT..][..4].copy_from_slice(&(mask as u32).to_le_bytes());
        }
        record[CELLS_AT] = SUM.of(&record[..CELLS_AT]) as u8;
        record.extend(modbus_frame(head.address.unwrap_or(0), kind, &[]).unwrap_or_default());
        record
    }

    fn request(&self, spec: &MessageSpec, address: u8) -> Option<Vec<u8>> {
        // To Modbus, address 0 is everyone.
        modbus_frame(address, spec.id, &[2, 0, 0]).filter(|_| address != 0)
    }
}

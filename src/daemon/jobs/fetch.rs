//! The jobs that fetch: `status`, `logs`, `capture` and `history`.

use std::io::Write;
use std::ops::Range;
use std::time::Duration;

use miniz_oxide::deflate::core::CompressorOxide;
use miniz_oxide::deflate::stream::deflate;
use miniz_oxide::{MZFlush, MZStatus};

use super::queue::Ending;
use super::{Failure, Worker};
use crate::clock;
use crate::field::capture::Capture;
use crate::history::{History, Query, ReadOnlySpool, Record};
use crate::manage::job::MAX_CAPTURE_MS;
use crate::observe::{counted, plan_size, recent_log};
use crate::source::choices;
use crate::wire::json::write_json;

/// The most that an output may have, compressed.
const MAX_OUTPUT_BYTES: u64 = 4_000_000;
/// A capture ends early when it has this many bytes, uncompressed.
const MAX_CAPTURE_BYTES: usize = 2_000_000;

impl Worker<'_> {
    pub(super) fn fetch_status(&self) -> Result<Ending, Failure> {
        let mut line = serde_json::to_vec(&self.gateway.status())?;
        line.push(b'\n');
        self.output(&line, String::new())
    }

    pub(super) fn fetch_logs(&self) -> Result<Ending, Failure> {
        let (lines, dropped) = recent_log::read();
        let detail = match dropped {
            0 => String::new(),
            _ => format!("only the journal still has the {} before", counted(dropped, "line")),
        };
        self.output(lines.as_bytes(), detail)
    }

    pub(super) async fn capture(&self, id: u64, name: &str, ms: u64) -> Result<Ending, Failure> {
        let config = self.gateway.config();
        let Some(bus) = config.buses.iter().find(|bus| bus.name == name) else {
            let known = choices(name, config.buses.iter().map(|bus| bus.name.as_str()));
            return Err(format!("there is no bus {name:?}; {known}").into());
        };
        if ms > MAX_CAPTURE_MS {
            return Err(format!("a capture lasts at most {} s", MAX_CAPTURE_MS / 1000).into());
        }
        self.report_progress(id, "capture", "listening").await;
        let slot = &self.gateway.intakes.capture;
        slot.replace(Some(Capture::new(bus, MAX_CAPTURE_BYTES)));
        self.gateway.buses.reread(name);
        tokio::time::sleep(Duration::from_millis(ms)).await;
        let (bytes, is_full) = slot.take().map(Capture::finish).unwrap_or_default();
        if bytes.is_empty() {
            return Err(format!("nothing has passed on {name}").into());
        }
        let detail = format!("it ended early, at {}", plan_size(MAX_CAPTURE_BYTES as u64));
        let (limit, detail) = (self.output_limit(), if is_full { detail } else { String::new() });
        let output = self.on_disk(move |_| Compressor::all(&bytes, limit)).await?;
        Ok(Ending::Output(output, detail))
    }

    pub(super) async fn fetch_history(
        &self,
        unix_ms: Range<i64>,
        devices: Vec<String>,
        points: Vec<String>,
    ) -> Result<Ending, Failure> {
        let spool = ReadOnlySpool::new(&self.gateway.config().gateway.data_dir);
        let mut compressor = Compressor::new(self.output_limit());
        let read = move |_: &_| {
            let has_late_copies = spool.has_late_messages();
            let query = Query { unix_ms, devices, points, has_late_copies };
            let mut history = History::open(&spool, &query)?;
            let (mut count, mut line) = (0, Vec::new());
            while let records = history.next_records()?
                && !records.is_empty()
            {
                for reading in records.iter().flat_map(Record::readings) {
                    let time = reading.time;
                    line.clear();
                    write_json(&mut line, &reading.into())?;
                    writeln!(line)?;
                    compressor.push(&line, MZFlush::None).map_err(|why| {
                        let time = humantime::format_rfc3339_seconds(time);
                        format!("{why}; that is reached at {time}, so ask for less")
                    })?;
                    count += 1;
                }
            }
            compressor.push(&[], MZFlush::Finish)?;
            Ok(Ending::Output(compressor.output, counted(count, "reading")))
        };
        self.on_disk(read).await
    }

    fn output(&self, plain: &[u8], detail: String) -> Result<Ending, Failure> {
        Ok(Ending::Output(Compressor::all(plain, self.output_limit())?, detail))
    }

    fn output_limit(&self) -> u64 {
        let room = self.gateway.pipeline.borrow_mut().budget(clock::now()).room_now();
        room.unwrap_or(u64::MAX).min(MAX_OUTPUT_BYTES)
    }
}

/// Compresses as it goes, so that an output which is too large is found before it fills the memory.
struct Compressor {
    state: Box<CompressorOxide>,
    output: Vec<u8>,
    limit: u64,
}

impl Compressor {
    fn new(limit: u64) -> Self {
        Self { state: Box::default(), output: Vec::new(), limit }
    }

    fn all(plain: &[u8], limit: u64) -> Result<Vec<u8>, Failure> {
        let mut compressor = Self::new(limit);
        compressor.push(plain, MZFlush::Finish)?;
        Ok(compressor.output)
    }

    fn push(&mut self, mut plain: &[u8], flush: MZFlush) -> Result<(), Failure> {
        let mut buffer = [0; 1024];
        loop {
            let step = deflate(&mut self.state, plain, &mut buffer, flush);
            let status = step.status.map_err(|error| format!("cannot compress: {error:?}"))?;
            plain = &plain[step.bytes_consumed..];
            self.output.extend_from_slice(&buffer[..step.bytes_written]);
            if self.output.len() as u64 > self.limit {
                let by = if self.limit < MAX_OUTPUT_BYTES { "uplink.budget now" } else { "a job" };
                let limit = plan_size(self.limit);
                return Err(format!("the output is more than the {limit} that {by} allows").into());
            }
            if status == MZStatus::StreamEnd || plain.is_empty() && flush == MZFlush::None {
                return Ok(());
            }
        }
    }
}

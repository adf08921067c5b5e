//! `ampgate history`: prints the readings that the spool holds.

mod time;

use std::io::{self, BufWriter, Write};
use std::ops::Range;

use super::output::{Format, Printer};
use super::{ConfigFile, Failure};
use crate::history::{Error, History, Query, ReadOnlySpool, Record, csv};
use crate::model::MAX_UNIX_MS;
use crate::{clock, config};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: ConfigFile,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    format: Format,
    /// Print CSV, for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

// Which readings are wanted.
#[derive(clap::Args)]
pub struct Selection {
    /// From this time on: 1h (ago), today, 2026-03-01, "2026-03-01 12:00" or RFC 3339; in UTC unless
    /// it has an offset
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    since: String,
    /// Only what came before this time; a date alone is the start of that day
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    until: Option<String>,
    /// Only this device; repeat it for several
    #[arg(long, value_name = "NAME")]
    pub device: Vec<String>,
    /// Only this point; repeat it for several
    #[arg(long, value_name = "NAME")]
    pub point: Vec<String>,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let unix_ms = args.selection.period(clock::unix_ms()).map_err(Failure::Usage)?;
    let spool = ReadOnlySpool::new(&config::data_dir(&args.file.config)?);
    let (devices, points) = (args.selection.device.clone(), args.selection.point.clone());
    let query = Query { unix_ms, devices, points, has_late_copies: spool.has_late_messages() };
    let mut history = History::open(&spool, &query).map_err(|error| match error {
        Error::Unknown(why) => Failure::Usage(why),
        Error::Io(error) => Failure::Run(error),
    })?;

    let (mut printer, mut table) = (Printer::new(args.format), BufWriter::new(io::stdout()));
    if args.csv {
        csv::write_header(&mut table)?;
    }
    let mut has_any = false;
    while let records = history.next_records()?
        && !records.is_empty()
    {
        let mut readings = records.iter().flat_map(Record::readings).inspect(|_| has_any = true);
        if args.csv {
            readings.try_for_each(|reading| csv::write_row(&mut table, &reading))?;
        } else {
            printer.print(readings)?;
        }
    }
    table.flush()?;
    if !has_any {
        let Range { start, end } = query.unix_ms;
        let until =
            args.selection.until.as_ref().map(|_| format!(" and before {}", time::show(end)));
        let (since, until) = (time::show(start), until.unwrap_or_default());
        log::info!("the spool has no such readings since {since}{until}");
    }
    Ok(())
}

impl Selection {
    pub fn period(&self, now_ms: i64) -> Result<Range<i64>, String> {
        let parse = |option: &str, text: &str| {
            time::parse(text, now_ms).map_err(|why| format!("{option} {text:?}: {why}"))
        };
        let since = parse("--since", &self.since)?;
        let Some(until) = &self.until else { return Ok(since..MAX_UNIX_MS + 1) };
        let until = parse("--until", until)?;
        if until <= since {
            let (since, until) = (time::show(since), time::show(until));
            return Err(format!("--until is {until}, which is not after --since, {since}"));
        }
        Ok(since..until)
    }
}

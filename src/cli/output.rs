//! Readings and tables on stdout: columns for people, or with `--json` one object a line.

use std::io::{self, Write};
use std::time::SystemTime;

use crate::model::{Point, Raw, Value};
use crate::observe::printable;
use crate::profile::MessageSpec;
pub use crate::wire::json::Row;
use crate::wire::json::{write_message_half, write_point_half};

// The option that chooses between columns and JSON.
#[derive(Clone, Copy, clap::Args)]
pub struct Format {
    /// Print one JSON object a line
    #[arg(long, global = true)]
    pub json: bool,
}

impl<'a> Row<'a> {
    /// A value straight from a device. `None` if it was not reported.
    pub fn from_values(
        time: Option<SystemTime>,
        spec: &'a MessageSpec,
        point: &'a Point,
        raw: Raw<'a>,
    ) -> Option<Self> {
        Some(Self {
            time,
            time_trusted: true,
            identity: None,
            topic: &spec.topic,
            device: None,
            message: &spec.name,
            point: &point.name,
            value: point.value(raw)?,
            unit: Some(point.unit.as_str()).filter(|unit| !unit.is_empty()),
            label: point.label(raw),
        })
    }
}

/// On Linux, a pipe takes a write of up to this size whole or not at all; see pipe(7).
const PIPE_BUF: usize = 4096;

/// The columns before the value.
const COLUMNS: usize = 7;

/// Prints readings. It writes only whole lines, so a killed process leaves no half line in a pipe.
pub struct Printer {
    /// The lines that are not yet written.
    out: Vec<u8>,
    /// The start of the last object. Formatting it is most of a line's cost, so it is used again.
    message_half: Vec<u8>,
    json: bool,
    has_header: bool,
    /// The length of the longest text so far in each column.
    widths: [usize; COLUMNS],
}

impl Printer {
    pub fn new(format: Format) -> Self {
        Self {
            out: Vec::new(),
            message_half: Vec::new(),
            json: format.json,
            has_header: false,
            widths: [0; COLUMNS],
        }
    }

    /// Prints `rows` and flushes them.
    pub fn print<'a>(
        &mut self,
        rows: impl IntoIterator<Item = impl Into<Row<'a>>>,
    ) -> io::Result<()> {
        let mut stdout = io::stdout().lock();
        let mut previous = None;
        for row in rows {
            let row = row.into();
            let earlier = self.out.len();
            if self.json {
                self.write_object(&row, previous.as_ref())?;
            } else {
                self.write_columns(&row)?;
            }
            previous = Some(row);
            if self.out.len() > PIPE_BUF {
                stdout.write_all(&self.out[..earlier])?;
                self.out.drain(..earlier);
            }
        }
        stdout.write_all(&self.out)?;
        self.out.clear();
        stdout.flush()
    }

    /// Prints a line that is no reading, and flushes it.
    pub fn print_line(&mut self, line: &str) -> io::Result<()> {
        writeln!(self.out, "{line}")?;
        self.print(std::iter::empty::<Row<'_>>())
    }

    fn write_object<'a>(&mut self, row: &Row<'a>, previous: Option<&Row<'a>>) -> io::Result<()> {
        if !previous.is_some_and(|previous| previous.has_message_of(row)) {
            self.message_half.clear();
            write_message_half(&mut self.message_half, row)?;
        }
        self.out.extend_from_slice(&self.message_half);
        write_point_half(&mut self.out, row)?;
        writeln!(self.out)
    }

    /// Later rows are not known yet, so a column has a usual width, and grows when a text needs more.
    fn write_columns(&mut self, row: &Row<'_>) -> io::Result<()> {
        let mark = if row.time_trusted { "" } else { "?" };
        let time = row.time.map(|time| format!("{}{mark}", humantime::format_rfc3339_millis(time)));
        let seq = row.identity.map(|(_, _, seq)| seq.to_string());
        let mut columns = [
            ("TIME", 25, time.as_deref()),
            ("GATEWAY", 10, row.identity.map(|(gateway, ..)| gateway)),
            ("TOPIC", 11, Some(row.topic)),
            ("SEQ", 6, seq.as_deref()),
            ("DEVICE", 9, row.device),
            ("MESSAGE", 13, Some(row.message)),
            ("POINT", 28, Some(row.point)),
        ];
        for ((_, width, text), longest) in columns.iter_mut().zip(&mut self.widths) {
            *longest = text.map_or(0, |it| it.chars().count()).max(*longest);
            *width = (*width).max(*longest);
        }
        let known =
            || columns.iter().filter_map(|&(title, width, text)| Some((title, width, text?)));
        if !std::mem::replace(&mut self.has_header, true) {
            known().try_for_each(|(title, width, _)| write!(self.out, "{title:width$} "))?;
            writeln!(self.out, "VALUE")?;
        }
        known().try_for_each(|(_, width, text)| write!(self.out, "{:width$} ", printable(text)))?;
        writeln!(self.out, "{}", value_for_people(row))
    }
}

/// The value with its unit or its label.
pub fn value_for_people(row: &Row<'_>) -> String {
    let text = match (row.value, row.label, row.unit) {
        (value, Some(label), _) => format!("{value} ({label})"),
        (Value::Number(number), _, Some(unit)) => format!("{number} {unit}"),
        (value, ..) => value.to_string(),
    };
    printable(&text).into_owned()
}

/// Prints `rows` under `titles`, each column as wide as it needs.
pub fn print_table<const N: usize>(titles: [&str; N], rows: &[[String; N]]) -> io::Result<()> {
    let lines =
        || std::iter::once(titles).chain(rows.iter().map(|row| row.each_ref().map(String::as_str)));
    let widths: [usize; N] =
        std::array::from_fn(|at| lines().map(|line| line[at].chars().count()).max().unwrap_or(0));
    let mut out = io::stdout().lock();
    lines().try_for_each(|line| {
        let cells: Vec<String> = line
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{:width$}", printable(cell)))
            .collect();
        writeln!(out, "{}", cells.join("  ").trim_end())
    })
}

/// Prints one line of JSON.
pub fn print_json(object: &impl serde::Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string(object)?)
}

//! `ampgate audit`

use super::output::{Format, print_json, print_table};
use super::{ConfigFile, Failure};
use crate::control::AuditLine;
use crate::daemon::admin::Request;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: ConfigFile,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let lines: Vec<AuditLine> = args.file.ask(&Request::Audit)?;
    if args.format.json {
        return Ok(lines.iter().try_for_each(print_json)?);
    }
    let row = |line: AuditLine| {
        let AuditLine { received, source, id, device, point, value, text, status, reason, .. } =
            line;
        let value = text.or(value.map(|value| value.to_string())).unwrap_or_default();
        let place = if point.is_empty() { device } else { format!("{device}/{point}") };
        [received, source, id, place, value, status, reason]
    };
    let rows: Vec<_> = lines.into_iter().map(row).collect();
    Ok(print_table(["TIME", "FROM", "ID", "POINT", "VALUE", "STATUS", "REASON"], &rows)?)
}

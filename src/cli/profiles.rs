//! `ampgate profiles`

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;

use super::Failure;
use super::output::{Format, print_json, print_table};
use crate::profile::{self, BUILT_IN, import};
use crate::source::Source;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Print this profile's file, to start one of your own from
    #[arg(conflicts_with = "json")]
    name: Option<String>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print a Modbus profile for a maker's register table. What the table leaves open is asked for
    Import {
        /// The table, with commas, semicolons or tabs
        #[arg(value_name = "TABLE.csv")]
        file: PathBuf,
        #[command(flatten)]
        options: import::Options,
    },
}

pub fn run(args: &Args) -> Result<(), Failure> {
    if let Some(Command::Import { file, options }) = &args.command {
        let imported = import::import(&Source::read_any_encoding(file, &Arc::default())?, options)?;
        imported.notes.iter().for_each(|note| log::info!("{note}"));
        return Ok(io::stdout().write_all(imported.profile.as_bytes())?);
    }
    if let Some(name) = &args.name {
        return Ok(io::stdout().write_all(profile::built_in_text(name)?.as_bytes())?);
    }
    let mut rows = Vec::new();
    for (name, _) in BUILT_IN {
        let profile = profile::load(name, Path::new(""))?;
        rows.push([
            (*name).to_owned(),
            profile.protocol.spec().name.to_owned(),
            profile.description,
        ]);
    }
    if args.format.json {
        let print = |[name, protocol, description]: &[String; 3]| {
            print_json(&json!({ "name": name, "protocol": protocol, "description": description }))
        };
        return Ok(rows.iter().try_for_each(print)?);
    }
    Ok(print_table(["NAME", "PROTOCOL", "DESCRIPTION"], &rows)?)
}

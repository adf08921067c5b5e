//! An input is a register table. It is imported with no answers, and with an answer to every question.

use clap::Parser;

use super::{Reached, Target};
use crate::profile::import::{Options, import};
use crate::source::Source;

/// Makers' register tables.
pub const REGISTER_TABLE: Target = Target { run, seeds, heap_mib: 64 };

const ANSWERS: &str = "import --addresses one-based --radix decimal --table input --word-order low-first \
                       --scale divides --decimal-mark comma --offset raw --halves join --type u16 --skip-bad-rows";

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    options: Options,
}

fn run(input: &[u8]) -> Reached {
    let source = Source::new("table.csv", "", String::from_utf8_lossy(input));
    let mut is_imported = false;
    for options in [Options::default(), Command::parse_from(ANSWERS.split_whitespace()).options] {
        let outcome = import(&source, &options);
        is_imported |= outcome.is_ok();
        let text = outcome.map_or_else(|error| error.to_string(), |it| it.profile);
        assert!(
            !text.contains(|it: char| it.is_control() && it != '\n'),
            "{text:?} could command a terminal"
        );
    }
    is_imported
}

fn seeds() -> Vec<Vec<u8>> {
    let tables = [
        "name,table,address,type,scale,offset,unit\nsoc,holding,78 80,u32 low word first,1E-1,-100,%\n",
        "Input registers\r\nSignal;R/W;Type;Unit;Gain;Register;Bytes\r\n\"Model\r\nname\";RO;String(8);;;30000~30003;8\r\n\
         Power;RO;I32;0,1 kW;10;32.080;4\r\nReserved;;;;;1;\r\n",
        "Description\tHex\tEnd\tFC\tFormat\tSigned\tScale\nEnergy\t0x10\t0x11\t03/06\tDWORD\tyes\t10^-2\n",
    ];
    tables.map(Vec::from).into()
}

//! The subcommands with which a user sets a gateway up and examines a bus.

mod check_and_simulate;
mod doctor;
mod history;
mod import;
mod init;
mod read_and_record;

//! Reading devices: each protocol and profile, against real captures and other implementations.

mod batteries;
mod buses;
mod captures;
mod dbc;
mod hybrids;
mod modbus;
mod sensors;
mod serial;
mod sunspec;

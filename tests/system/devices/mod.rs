//! Reading devices: each protocol and profile, against real captures and other implementations.

mod batteries;
mod buses;
mod captures;
mod dbc;
mod hybrids;
mod modbus;
mod programs;
mod sensors;
mod serial;
mod sticks;
mod sunspec;

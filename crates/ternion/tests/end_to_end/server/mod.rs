//! The server, in this process and on a device whose steps the tests control. `tests/clients` drives the real binary.

mod faults;
mod protocol;
mod refusals;
mod rig;

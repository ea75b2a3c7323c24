//! The server, in this process and on a device whose steps the tests control. `tests/clients` drives the real binary.

mod agents;
mod answers;
mod fairness;
mod faults;
mod histories;
mod protocol;
mod refusals;
mod responses;
mod rig;

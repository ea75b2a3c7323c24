//! The server, in this process and on a device whose steps the tests control. `tests/clients` drives the real binary.

mod adapters;
mod agents;
mod answers;
mod command;
mod connections;
mod fairness;
mod faults;
mod fields;
mod forms;
mod histories;
mod protocol;
mod refusals;
mod responses;
mod rig;

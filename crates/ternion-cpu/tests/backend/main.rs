//! The back end, through its public interface.

mod bad_input;
mod rig;
mod same_bits;
mod screened_head;

//! Reading the parts of a request that the protocols have in common.

mod fields;
mod history;
pub mod settings;
pub mod tools;
pub mod unsupported;

pub use fields::{Field, Fields};
pub use history::History;

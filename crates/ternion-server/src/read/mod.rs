//! Reading the parts of a request that the protocols have in common.

mod fields;
pub mod formats;
mod history;
mod json;
mod sampling;
pub mod settings;
pub mod tools;
pub mod unsupported;

pub use fields::{Field, Fields};
pub use history::{History, notice};
pub use json::{Allowance, parse_json, without_mark};

//! Reading the parts of a request that the protocols have in common.

mod fields;
pub mod formats;
mod history;
pub mod images;
mod json;
mod sampling;
pub mod settings;
pub mod tools;
pub mod unsupported;

pub use fields::{Field, Fields};
pub use history::{History, Part, join, notice};
pub use json::{Allowance, MAX_TEXT_BYTES, parse_json, without_mark};

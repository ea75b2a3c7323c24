//! Takes an answer apart as it streams: its thinking, its text and its calls. How it was cut into pieces does not matter.

mod calls;
mod code;
mod syntax;
mod thinking;
mod xml;

pub use calls::{Binding, CallReader};
pub use thinking::ThinkingReader;

/// Whether `text` is too short to tell if it starts with `marker`.
fn may_become(text: &str, marker: &str) -> bool {
    text.len() < marker.len() && marker.starts_with(text)
}

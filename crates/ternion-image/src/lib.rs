//! Internal to Ternion, with no stable interface: use the `ternion` crate.
//!
//! Images, from their files to the patches that a vision tower takes. An [`Image`] knows its size from its header alone, so a
//! [`Processor`] can say how many tokens it will be before any pixel is decoded. This crate knows no model and no device.

mod damage;
mod file;
mod pixels;
mod processor;
mod sizing;

pub use file::{Error, Image, MAX_ASPECT_RATIO, MAX_BYTES, MAX_PIXELS};
pub use pixels::{Filter, Pixels, Size};
pub use processor::{Processor, View};
pub use sizing::{Layout, Sizing};

//! What one rendering may use.
//!
//! MiniJinja's fuel bounds the steps and the bytes that are made. It does not count a list that holds another twice as
//! twice the size, nor see how deep it is, until printing, comparing or dropping it has used up the memory or the stack.

use std::time::Instant;

use minijinja::value::ValueKind;
use minijinja::{Error, Value};

use super::dialect::invalid;
use crate::sandbox::{TIME, out_of_time};

const MAX_DEPTH: usize = 64;
/// What a value counts for besides its contents.
const ITEM_BYTES: usize = 8;

#[derive(Clone, Copy)]
pub struct Budget {
    /// MiniJinja's fuel. One pays for an instruction, or for 64 bytes.
    pub steps: u64,
    /// The size of any one value, and of the prompt.
    bytes: usize,
    deadline: Instant,
}

impl Budget {
    /// For a conversation of `size` bytes.
    pub fn for_size(size: usize) -> Self {
        Self {
            // Some templates look through the whole conversation for each message.
            steps: (1_000_000 + 100 * size as u64).min(20_000_000),
            bytes: size.saturating_mul(8).saturating_add(1 << 20),
            deadline: Instant::now() + TIME,
        }
    }

    /// For each value that an operation gives.
    pub fn check(&self, value: &Value) -> Result<(), Error> {
        self.size_of(value).map(drop)
    }

    /// In bytes, if that is within the budget.
    pub fn size_of(&self, value: &Value) -> Result<usize, Error> {
        self.check_time()?;
        let mut bytes = 0;
        self.add_up(value, 0, &mut bytes)?;
        Ok(bytes)
    }

    pub fn check_time(&self) -> Result<(), Error> {
        if Instant::now() > self.deadline { Err(invalid(out_of_time())) } else { Ok(()) }
    }

    pub fn check_bytes(&self, bytes: usize) -> Result<(), Error> {
        if bytes > self.bytes {
            return Err(invalid(format!("it made a text or a list of more than {} bytes", self.bytes)));
        }
        Ok(())
    }

    fn add_up(&self, value: &Value, depth: usize, bytes: &mut usize) -> Result<(), Error> {
        *bytes += ITEM_BYTES + value.as_str().map_or(0, str::len);
        self.check_bytes(*bytes)?;
        if depth > MAX_DEPTH {
            return Err(invalid(format!("it nested lists or dicts more than {MAX_DEPTH} deep")));
        }
        let Some(items) = value.as_object().and_then(|object| object.try_iter()) else { return Ok(()) };
        for item in items {
            let entry = (value.kind() == ValueKind::Map).then(|| value.get_item(&item)).transpose()?;
            for part in [Some(item), entry].iter().flatten() {
                // Keyword arguments last only for their call.
                if !value.is_kwargs() {
                    check_storable(part)?;
                }
                self.add_up(part, depth + 1, bytes)?;
            }
        }
        Ok(())
    }
}

/// A namespace or a loop changes after it was measured, so what held one could grow unseen, or hold itself.
pub fn check_storable(value: &Value) -> Result<(), Error> {
    // MiniJinja does not export these types.
    match value.as_object().and_then(|object| object.type_name().rsplit("::").next()) {
        Some("Namespace" | "Loop") => Err(invalid("it put a namespace or `loop` inside another value")),
        _ => Ok(()),
    }
}

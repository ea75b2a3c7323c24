//! Places values in buffers: those that last end to end, and a program's scratch in the room of what is no longer read.

use std::collections::HashMap;
use std::ops::Range;

use crate::{ALIGNMENT, Address, Backend, Graph, Operands, Result, Sizes};

/// Allocates room for each of `lengths`, end to end. A new buffer starts where one would outgrow
/// [`Backend::largest_value`].
pub fn allocate_all(backend: &mut dyn Backend, lengths: impl Iterator<Item = u64>) -> Result<Vec<Address>> {
    let mut addresses = Vec::new();
    let mut lengths = lengths.map(|bytes| bytes.next_multiple_of(ALIGNMENT)).peekable();
    while let Some(mut end) = lengths.next() {
        let mut offsets = vec![0];
        while let Some(bytes) = lengths.next_if(|bytes| end + bytes <= backend.largest_value()) {
            offsets.push(end);
            end += bytes;
        }
        let buffer = backend.allocate(end)?;
        addresses.extend(offsets.into_iter().map(|offset| Address { buffer, offset }));
    }
    Ok(addresses)
}

/// Where the scratch values of one program lie.
pub struct Placement {
    /// Each value's offset, by id.
    pub offsets: HashMap<usize, u64>,
    /// The size of the buffer.
    pub bytes: u64,
}

/// Gives each scratch value the lowest offset that is free from its writer to its last reader.
pub fn place(graph: &Graph, operands: &[Operands], capacity: Sizes) -> Placement {
    let mut last_use = HashMap::new();
    for (index, op) in operands.iter().enumerate() {
        last_use.extend(op.reads.iter().chain(&op.writes).chain(&op.room).map(|value| (value.id, index)));
    }
    let mut placement = Placement { offsets: HashMap::new(), bytes: 0 };
    // Sorted by offset.
    let mut live: Vec<(Range<u64>, usize)> = Vec::new();
    for (index, op) in operands.iter().enumerate() {
        for &value in op.writes.iter().chain(&op.room).filter(|&&value| !graph.is_lasting(value)) {
            let bytes = capacity.bytes(value).next_multiple_of(ALIGNMENT);
            let mut start = 0;
            let mut slot = 0;
            while let Some((taken, _)) = live.get(slot).filter(|(taken, _)| taken.start < start + bytes) {
                (start, slot) = (taken.end, slot + 1);
            }
            live.insert(slot, (start..start + bytes, value.id));
            placement.offsets.insert(value.id, start);
            placement.bytes = placement.bytes.max(start + bytes);
        }
        live.retain(|(_, id)| last_use[id] > index);
    }
    placement
}

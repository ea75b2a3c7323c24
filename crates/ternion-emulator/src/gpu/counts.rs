//! What a dispatch executes and loads, for models of a kernel's cost.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};

use super::memory::MemoryMap;

/// Each counts once for a whole wave.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Instructions {
    /// With waits and hints.
    pub all: u64,
    /// Those of the vector ALU. A dual issue is one.
    pub vector: u64,
}

impl Instructions {
    pub fn of(text: &str) -> Self {
        Self { all: 1, vector: text.starts_with("v_").into() }
    }
}

impl AddAssign for Instructions {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        self.all += other.all;
        self.vector += other.vector;
    }
}

/// The vector loads from one allocation.
struct Traffic {
    /// A bit for each of its bytes that has been loaded.
    touched: Vec<u64>,
    distinct_bytes: u64,
    /// By the bytes that a lane asks for. Lanes that name the same address in one instruction count once.
    bytes_by_width: BTreeMap<u64, u64>,
}

impl Traffic {
    fn new(allocation: &Range<u64>) -> Self {
        let touched = vec![0; (allocation.end - allocation.start).div_ceil(64) as usize + 1];
        Self { touched, distinct_bytes: 0, bytes_by_width: BTreeMap::new() }
    }

    fn add(&mut self, offset: u64, bytes: u64) {
        *self.bytes_by_width.entry(bytes).or_default() += bytes;
        let bits = ((1u128 << bytes) - 1) << (offset % 64);
        for (word, bits) in self.touched[offset as usize / 64..].iter_mut().zip([bits as u64, (bits >> 64) as u64]) {
            self.distinct_bytes += u64::from((bits & !*word).count_ones());
            *word |= bits;
        }
    }
}

#[derive(Default)]
pub struct Counts {
    pub instructions: Instructions,
    /// By the start of the allocation.
    traffic: BTreeMap<u64, Traffic>,
}

impl Counts {
    /// Counts a load of `bytes` at each of `pointers` that is into an allocation.
    #[inline(never)]
    pub fn add_load(&mut self, memory: &MemoryMap, mut pointers: [u64; 32], bytes: u64) {
        pointers.sort_unstable();
        let mut rest = &pointers[..];
        while let [first, later @ ..] = rest {
            let Some(allocation) = memory.find(*first, bytes) else {
                rest = later;
                continue;
            };
            let (within, beyond) = rest.split_at(rest.partition_point(|pointer| pointer + bytes <= allocation.end));
            let traffic = self.traffic.entry(allocation.start).or_insert_with(|| Traffic::new(allocation));
            within.chunk_by(u64::eq).for_each(|same| traffic.add(same[0] - allocation.start, bytes));
            rest = beyond;
        }
    }

    /// The members of a JSON object.
    pub fn json(&self) -> String {
        let of_allocation = |traffic: &Traffic| {
            let widths = traffic.bytes_by_width.iter().map(|(width, bytes)| format!(r#""{width}": {bytes}"#));
            let widths = Vec::from_iter(widths).join(", ");
            format!(r#"{{"distinct_bytes": {}, "bytes_by_width": {{{widths}}}}}"#, traffic.distinct_bytes)
        };
        let loads = Vec::from_iter(self.traffic.values().map(of_allocation)).join(", ");
        let Instructions { all, vector } = self.instructions;
        format!(r#""instructions": {all}, "vector_instructions": {vector}, "loads": [{loads}]"#)
    }
}

//! Keeps memory busy between two products. A thread that waits fetches the start of its share of the next one.

use crate::simd::{Line, prefetch_early};

/// A gate has two matrices, each of which is read as four streams.
const MAX_STREAMS: usize = 8;
/// Half of the smallest second-level cache.
const MOST_LINES: usize = (256 << 10) / size_of::<Line>();
/// Of each stream. So few that a thread soon looks for its next job again.
const LINES_AT_ONCE: usize = 2;

/// The lines that one thread will read first. They are only ever prefetched, so they need not outlive it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lead {
    starts: [usize; MAX_STREAMS],
    streams: usize,
    /// Of each stream.
    lines: usize,
    fetched: usize,
}

impl Lead {
    pub fn new(streams: impl Iterator<Item = *const Line>, lines: usize) -> Self {
        let mut lead = Self::default();
        for (start, stream) in lead.starts.iter_mut().zip(streams) {
            (*start, lead.streams) = (stream.addr(), lead.streams + 1);
        }
        Self { lines: lines.min(MOST_LINES / lead.streams.max(1)), ..lead }
    }

    /// Goes on with `self` if `next` is the same, and otherwise starts on that.
    pub fn follow(&mut self, next: &Self) {
        if self.starts[0] != next.starts[0] {
            *self = *next;
        }
    }

    /// Asks for a few more lines, unless none is left.
    pub fn advance(&mut self) -> bool {
        let lines = self.fetched..self.lines.min(self.fetched + LINES_AT_ONCE);
        self.fetched = lines.end;
        for line in lines.clone() {
            for start in &self.starts[..self.streams] {
                prefetch_early(std::ptr::without_provenance::<Line>(*start).wrapping_add(line));
            }
        }
        !lines.is_empty()
    }
}

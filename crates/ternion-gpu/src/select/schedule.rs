//! How the blocks of a product on tensor cores share its tiles, and how long that takes. See `gemm_schedule.cuh`.

use super::COUNTERS;
use super::tiling::{Span, Tiling};

/// The most workers that share a tile.
const MOST_SHARERS: usize = 16;

/// The times are a model, in a multiprocessor's cycles. They only have to rank the choices.
#[derive(Clone, Copy)]
pub struct Schedule {
    pub most_workers: usize,
    steps: usize,
    /// The warps of a worker, each of which has a counter for a shared tile.
    warps: usize,
    step_cycles: usize,
    /// For a tile's sums to go to memory, or to come back.
    sums_cycles: usize,
}

impl Schedule {
    /// A tile that is never to be shared counts as one step.
    pub fn new(tiling: Tiling, span: Span, steps: usize, multiprocessors: usize, warpgroups: bool) -> Self {
        let Tiling { tokens, depth, cluster, resident, .. } = tiling;
        // An instruction takes 64 slots and 32 bytes of each token, with a fixed part for making its operands ready.
        let instructions = tiling.slots() / 64 * depth * span.token_bytes / 32;
        let multiplying = instructions * if warpgroups { 16 + tokens / 2 } else { 24 + tokens };
        let reading = tiling.slots() * depth * (span.code_bytes + span.scaling_bytes) / 24;
        // With so few bytes of weights, it is the tokens that L2 has trouble to deliver. A cluster's blocks each read a part.
        let is_ternary = span.code_bytes + span.scaling_bytes == span.cols / 4;
        let fetching = if is_ternary { depth * tokens * span.token_bytes / cluster / 22 } else { 0 };
        Self {
            most_workers: (multiprocessors * resident / cluster).max(1),
            steps,
            warps: cluster * tiling.warps(),
            step_cycles: resident * multiplying.max(reading).max(fetching),
            sums_cycles: resident * tiling.slots() * tokens / 7,
        }
    }

    /// How many workers take each tile of the last, short round, and the cycles that this takes.
    fn last_round(self, tiles: usize) -> (usize, usize) {
        /// The trips to L2 that tell a warp that it is the last.
        const ARRIVAL_CYCLES: usize = 2000;
        let left = tiles % self.most_workers;
        if left == 0 {
            return (1, 0);
        }
        let can_share = left * self.warps <= COUNTERS && left * self.steps * self.most_workers < u32::MAX as usize;
        let most = if can_share { (self.most_workers / left).min(self.steps).clamp(1, MOST_SHARERS) } else { 1 };
        let cycles = |sharers: usize| {
            let joining = if sharers > 1 { ARRIVAL_CYCLES + sharers * self.sums_cycles } else { 0 };
            self.steps.div_ceil(sharers) * self.step_cycles + joining + self.sums_cycles
        };
        (1..=most).map(|sharers| (sharers, cycles(sharers))).min_by_key(|&(_, cycles)| cycles).unwrap_or_default()
    }

    /// The workers among which the last round of `tiles` is shared, or zero if that would not pay.
    pub fn sharers(self, tiles: usize) -> usize {
        match self.last_round(tiles).0 {
            1 => 0,
            each => each * (tiles % self.most_workers),
        }
    }

    pub fn workers(self, tiles: usize) -> usize {
        tiles.max(self.sharers(tiles)).min(self.most_workers)
    }

    pub fn cycles(self, tiles: usize) -> usize {
        tiles / self.most_workers * (self.steps * self.step_cycles + self.sums_cycles) + self.last_round(tiles).1
    }
}

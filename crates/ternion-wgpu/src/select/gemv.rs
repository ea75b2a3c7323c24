//! How `gemv.wgsl` deals a product out to workgroups, teams and passes.

use std::ops::RangeInclusive;

use ternion_plan::RowClass;

use super::Selector;
use super::input::Input;
use super::product::Route;
use super::share::Share;
use crate::features::THREADS;
use crate::launch::Launch;

/// In a team.
const LEAST_LANES: usize = 4;
const MOST_LANES: usize = 128;
const MOST_PASSES: usize = 8;
/// Narrower teams read their rows in stretches that are too short for the memory.
const NARROWEST_WORTHWHILE: usize = 32;
/// Each takes some 20 registers.
const MOST_STEPS_AT_ONCE: usize = 3;
/// The registers of several tokens' sums leave room for no more threads.
const MOST_THREADS_FOR_SEVERAL: usize = 512;
/// Of workgroup memory, for the teams' sums, their reductions and any routing. The staged input may have the rest.
const RESERVED_BYTES: usize = 14 << 10;
/// Of those, for the teams' sums.
const PARTS_BYTES: usize = 8 << 10;

#[derive(Clone, Copy)]
struct Tiling {
    threads: usize,
    lanes: usize,
    passes: usize,
}

impl Tiling {
    /// In a workgroup.
    fn slots(self) -> usize {
        self.passes * 4 * self.threads / self.lanes
    }
}

/// The greatest power of two that is no more than `count`.
fn power_within(count: usize) -> usize {
    1 << count.max(1).ilog2()
}

impl Selector {
    /// The input rows in a tile.
    pub(super) fn gemv_tokens(self) -> usize {
        match self.class {
            RowClass::One => 1,
            RowClass::Many if self.features.subgroups.is_some() => 8,
            RowClass::Few | RowClass::Many => 4,
        }
    }

    /// Whether each workgroup narrows its own tile of `tokens` rows, which saves the dispatch that would do it for all.
    pub(super) fn stages(self, input: Input, tokens: usize) -> bool {
        let fits = tokens * input.staged_bytes() <= self.features.shared_bytes - RESERVED_BYTES;
        self.class != RowClass::Many
            && fits
            && (tokens == 1 || input.is_by_chunk() && self.features.subgroups.is_some())
    }

    fn tiling(self, share: &Share, route: Route, input: Input, tokens: usize, is_staged: bool) -> Tiling {
        let features = self.features;
        let mut lanes = power_within(input.chunks).clamp(LEAST_LANES, MOST_LANES);
        // Tiles of many tokens fill the GPU by themselves, and neighbouring teams then share their loads of the input.
        if self.class == RowClass::Many {
            return Tiling { threads: THREADS, lanes: lanes.min(8), passes: 1 };
        }
        // Staging is quickest with a thread for each octet. Metal, which has no such input, may refuse wide workgroups.
        let octets = if is_staged && input.is_by_chunk() { tokens * input.octets() } else { 0 };
        let most_threads = features.wide_threads().min(if tokens > 1 { MOST_THREADS_FOR_SEVERAL } else { usize::MAX });
        let threads = power_within(octets).clamp(THREADS, most_threads);
        // Staging several rows takes so long that there is about one workgroup for each core.
        let enough_threads = match (is_staged, tokens) {
            (true, 2..) => features.enough_groups / 4 * threads,
            (false, 3..) => features.enough_groups / 2 * THREADS,
            _ => features.enough_groups * THREADS,
        };
        // Teams are wide until there are enough threads. Beyond that, a workgroup takes its slots in passes.
        let teams = (share.blocks(1) * route.choices()).div_ceil(4);
        let passes = |lanes: usize| (teams * lanes).div_ceil(enough_threads);
        // Narrower teams then add up their sums less often, which is worth a somewhat uneven share of the slots.
        let most_passes = |lanes| {
            if !is_staged {
                1
            } else if lanes == MOST_LANES {
                MOST_PASSES / 2
            } else {
                MOST_PASSES
            }
        };
        while lanes > NARROWEST_WORTHWHILE && (passes(lanes).is_multiple_of(2) || passes(lanes) > most_passes(lanes)) {
            lanes /= 2;
        }
        let pieces = threads / features.subgroups.map_or(1, |[least, _]| least).min(lanes);
        let room = PARTS_BYTES / (4 * size_of::<f32>() * tokens * pieces);
        let passes = if is_staged { passes(lanes).min(MOST_PASSES).min(room).max(1) } else { 1 };
        Tiling { threads, lanes, passes }
    }

    /// `launch` is bound to `share`, and to `input` or its sources. It gets tiles of up to `tokens` rows.
    pub(super) fn gemv(self, launch: Launch, share: &Share, route: Route, input: Input, tokens: usize) -> Vec<Launch> {
        let is_staged = self.stages(input, tokens);
        let tiled = |tokens: usize, within: RangeInclusive<usize>| {
            let tiling = self.tiling(share, route, input, tokens, is_staged);
            let launch = launch.clone().set("THREADS", tiling.threads).set("LANES", tiling.lanes);
            let launch = if is_staged { input.staged(launch, tokens, tiling.threads) } else { launch };
            let steps = tiling.passes * input.chunks.div_ceil(tiling.lanes);
            // Each fetch of a mixture first waits for its expert's number, so the waits had better overlap.
            let is_at_once = matches!(route, Route::Summed(_)) && steps <= MOST_STEPS_AT_ONCE;
            let launch = launch.set("PASSES", tiling.passes).set("STEPS_AT_ONCE", if is_at_once { steps } else { 0 });
            // NVIDIA's compiler would fetch the next weights only after the input's many loads, and their products.
            let launch = launch.set("pins_loads", self.class == RowClass::Few && !is_staged && tokens > 2);
            route.tiled(launch, share, tokens, tiling.slots(), within)
        };
        match route {
            Route::None if self.class == RowClass::Few => {
                vec![tiled(2, 1..=2), tiled(tokens, 3..=tokens), tiled(tokens, tokens + 1..=usize::MAX)]
            }
            Route::None | Route::Indexed(_) | Route::Grouped(_) | Route::Summed(_) => {
                vec![tiled(tokens, 1..=self.class.most())]
            }
        }
    }
}

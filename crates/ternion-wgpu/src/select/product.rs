//! Products with weights: which kernel runs one, and in what tiles.

use std::ops::RangeInclusive;

use ternion_plan::{DType, InputPrecision, Layout, Linear, RowClass, Value};

use super::Selector;
use super::experts::Grouping;
use super::layout::{chunk_quads, is_coded};
use super::share::Share;
use crate::features::THREADS;
use crate::launch::{Launch, RowSlice};

/// The most workgroup memory that `gemv.wgsl` keeps a row in. Sizes are rounded up to a third of it.
const STAGED_BYTES: usize = 18 << 10;
/// The chunks of weights that a thread of `gemm.wgsl` has registers to fetch ahead.
const CHUNKS_AHEAD: usize = 4;
/// In a team of `gemv.wgsl`.
const LEAST_LANES: usize = 4;
/// Up to here, a step has too few tokens to fill a GPU with large tiles.
const FEW_TOKENS: usize = 96;

/// Which weights an output row is multiplied by.
#[derive(Clone, Copy)]
pub enum Route {
    None,
    /// Those of its expert in `chosen`, one row at a time.
    Indexed(Value),
    /// Likewise, but in tiles.
    Grouped(Grouping),
    /// Those of all of a token's experts in `chosen`, whose products are added up by their shares.
    Summed(Value),
}

impl Route {
    /// Output rows for each token.
    fn choices(self) -> usize {
        match self {
            Self::None | Self::Summed(_) => 1,
            Self::Indexed(chosen) | Self::Grouped(Grouping { chosen, .. }) => chosen.width,
        }
    }

    /// The rows of the input that make one output row.
    fn joined(self) -> usize {
        if let Self::Summed(chosen) = self { chosen.width } else { 1 }
    }

    /// Gives `launch` a workgroup for each block of `slots` in each tile, in the steps whose tokens are `within` a range.
    fn tiled(
        self,
        launch: Launch,
        share: &Share,
        tokens: usize,
        slots: usize,
        within: RangeInclusive<usize>,
    ) -> Launch {
        let blocks = share.blocks(slots);
        let work = share.work(tokens);
        let joined = self.joined();
        let tiles = move |step: RowSlice| match self {
            Self::None | Self::Indexed(_) | Self::Summed(_) => (step.rows * self.choices()).div_ceil(tokens),
            Self::Grouped(grouping) => grouping.tiles(step.rows),
        };
        let groups = move |step: RowSlice| if within.contains(&step.rows) { blocks * tiles(step) } else { 0 };
        launch
            .set("TOKENS", tokens)
            .per_step("tiles", tiles)
            .groups(groups)
            .work(move |step, _| work(joined * tiles(step)))
    }
}

impl Selector {
    /// The side of the cooperative matrices that run `linear`, if any do.
    pub(super) fn matrix_side(self, linear: &Linear) -> Option<usize> {
        let fits_f16 = match linear.layout() {
            Layout::Ternary(_) => linear.precision == InputPrecision::Int8 || linear.x.dtype == DType::I8,
            Layout::Dense(dtype) => dtype != DType::F32,
            Layout::Affine(_) | Layout::Fp8(_) => true,
        };
        self.features.matrix_side.filter(|_| fits_f16 && self.class == RowClass::Many)
    }

    /// The input rows in a tile of `gemv.wgsl`.
    pub(super) fn gemv_tokens(self) -> usize {
        match self.class {
            RowClass::One => 1,
            RowClass::Many if self.features.subgroups.is_some() => 8,
            RowClass::Few | RowClass::Many => 4,
        }
    }

    pub(super) fn product(self, linear: &Linear, route: Route) -> Option<Vec<Launch>> {
        let weight = linear.segments[0].weight;
        let (side, tokens) = match route {
            Route::None => (self.matrix_side(linear), self.gemv_tokens()),
            Route::Indexed(_) | Route::Summed(_) => (None, 1),
            Route::Grouped(grouping) => (grouping.side, grouping.tokens),
        };
        let input = self.input(linear, side.is_some(), route.joined())?;
        let is_staged = tokens == 1 && self.class != RowClass::Many && input.bytes() <= STAGED_BYTES;
        let mut launches = Vec::new();
        if !is_staged {
            if let Route::Summed(_) = route {
                return None;
            }
            let prepare = self.launch("prepare_input", linear.x).set("route", "none");
            let rows = input.rows;
            let prepare = input.rooms(input.sources(input.describe(prepare)), input.quad_type);
            let threads = if self.class == RowClass::Many { THREADS } else { self.features.wide_threads() };
            let prepare = prepare.set("THREADS", threads).set("is_coded", is_coded(weight.layout));
            launches.push(prepare.set("QUADS", chunk_quads(weight.layout)).groups(move |step| step.rows * rows));
        }
        for share in self.shares(linear)? {
            let launch = input.describe(self.launch(if side.is_some() { "gemm" } else { "gemv" }, linear.x));
            let launch = share.bind(launch, route).word("outputs_per_input", route.choices() / input.rows);
            let launch = if is_staged {
                let quads = input.bytes().next_multiple_of(STAGED_BYTES / 3) / input.quad_bytes;
                input.sources(launch).set("STAGED_QUADS", quads)
            } else {
                input.rooms(launch, if input.quad_type == "vec4f" { "vec4f" } else { "vec4u" })
            };
            match side {
                Some(side) => launches.extend(self.gemm(launch, &share, route, side)),
                None => launches.extend(self.gemv(launch, &share, route, [tokens, input.chunks])),
            }
        }
        Some(launches)
    }

    fn gemv(self, launch: Launch, share: &Share, route: Route, [tokens, chunks]: [usize; 2]) -> Vec<Launch> {
        let blocks = |lanes: usize| share.blocks(4 * THREADS / lanes);
        // Teams are wide until there are enough workgroups. Tiles of many tokens fill the GPU by themselves, and
        // neighbouring teams then share their loads of the input.
        let (least, enough) = if self.class == RowClass::Many { (8, 0) } else { (16, self.features.enough_groups) };
        let mut lanes = chunks.next_power_of_two().clamp(LEAST_LANES, THREADS);
        while lanes > least && blocks(lanes) * route.choices() > enough {
            lanes /= 2;
        }
        let launch = launch.set("LEAST_LANES", LEAST_LANES).word("log_lanes", lanes.ilog2() as usize);
        let tiled = |tokens, within| route.tiled(launch.clone(), share, tokens, 4 * THREADS / lanes, within);
        match route {
            Route::None if self.class == RowClass::Few => vec![tiled(2, 1..=2), tiled(tokens, 3..=usize::MAX)],
            Route::None | Route::Indexed(_) | Route::Grouped(_) | Route::Summed(_) => {
                vec![tiled(tokens, 1..=usize::MAX)]
            }
        }
    }

    fn gemm(self, launch: Launch, share: &Share, route: Route, side: usize) -> Vec<Launch> {
        let features = self.features;
        let layout = share.weight().layout;
        let shaped = |[tokens, slots]: [usize; 2], [down, across]: [usize; 2], within| {
            let chunks = (slots * 16 / chunk_quads(layout)).div_ceil(features.threads_for_subgroups(down * across));
            let launch =
                launch.clone().on_matrices(features, side, down * across).set("AHEAD", (CHUNKS_AHEAD / chunks).max(1));
            let launch = launch.set("BLOCK", slots).set("TEAMS_DOWN", down).set("TEAMS_ACROSS", across);
            route.tiled(launch, share, tokens, slots, within)
        };
        if let Route::Grouped(grouping) = route {
            return vec![shaped([grouping.tokens, 8 * side], [1, 4], 1..=usize::MAX)];
        }
        let has_room = features.shared_bytes >= 48 << 10 && features.threads_for_subgroups(8) <= features.most_threads;
        let (tile, teams) = if side == 16 && has_room { ([128; 2], [2, 4]) } else { ([64, 8 * side], [2; 2]) };
        vec![shaped([32, 4 * side], [2; 2], 1..=FEW_TOKENS), shaped(tile, teams, FEW_TOKENS + 1..=usize::MAX)]
    }
}

//! Products with weights: which kernel runs one, and in what tiles.

use std::ops::RangeInclusive;

use ternion_plan::{DType, InputPrecision, Layout, Linear, RowClass, Value};

use super::Selector;
use super::experts::Grouping;
use super::layout::chunk_quads;
use super::share::Share;
use crate::launch::{Launch, RowSlice};

/// The chunks of weights that a thread of `gemm.wgsl` has registers to fetch ahead.
const CHUNKS_AHEAD: usize = 4;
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
    pub fn choices(self) -> usize {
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
    pub fn tiled(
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
        let tiles = move |rows: usize| match self {
            Self::None | Self::Indexed(_) | Self::Summed(_) => (rows * self.choices()).div_ceil(tokens),
            Self::Grouped(grouping) => grouping.tiles(rows),
        };
        let launch = if *within.end() <= tokens {
            launch.word("tiles", tiles(*within.end()))
        } else {
            launch.per_step("tiles", move |step| tiles(step.rows))
        };
        let groups = move |step: RowSlice| if within.contains(&step.rows) { blocks * tiles(step.rows) } else { 0 };
        launch.set("TOKENS", tokens).groups(groups).work(move |step, _| work(joined * tiles(step.rows)))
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

    pub(super) fn product(self, linear: &Linear, route: Route) -> Option<Vec<Launch>> {
        let (side, tokens) = match route {
            Route::None => (self.matrix_side(linear), self.gemv_tokens()),
            Route::Indexed(_) | Route::Summed(_) => (None, 1),
            Route::Grouped(grouping) => (grouping.side, grouping.tokens),
        };
        let input = self.input(linear, side.is_some(), route.joined())?;
        let is_staged = self.stages(input, tokens);
        if !is_staged && matches!(route, Route::Summed(_)) {
            return None;
        }
        let mut launches = Vec::from_iter((!is_staged).then(|| self.prepare_input(input)));
        for share in self.shares(linear)? {
            let launch = self.hot_launch(if side.is_some() { "gemm" } else { "gemv" }, linear.x);
            let launch = input.describe(launch);
            let launch = share.bind(launch, route).word("outputs_per_input", route.choices() / input.rows);
            let element = if input.quad_type == "vec4f" { "vec4f" } else { "vec4u" };
            let launch = if is_staged { input.sources(launch) } else { input.rooms(launch, element) };
            launches.extend(match side {
                Some(side) => self.gemm(launch, &share, route, side),
                None => self.gemv(launch, &share, route, input, tokens),
            });
        }
        Some(launches)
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

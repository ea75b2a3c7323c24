//! Products with weights: which kernel runs one, in what form it takes its input, and how pieces are shared out.

use std::ops::RangeInclusive;

use ternion_plan::{DType, Finish, InputPrecision, Layout, Linear, RowClass, Segment, Value, Weight};

use super::experts::Grouping;
use super::layout::{chunk_quads, chunks, is_coded};
use super::{Selector, activation_name};
use crate::features::THREADS;
use crate::launch::{Binding, Launch, Room, Step};
use crate::shader::View;
use crate::weights::{Piece, pieces};

/// For each segment: its weights, bias, output, rows in the piece, rows in all, and multiplier.
const SEGMENT_NAMES: [[&str; 6]; Linear::MAX_SEGMENTS] = [
    ["weights_0", "bias_0", "out_0", "count_0", "width_0", "multiplier_0"],
    ["weights_1", "bias_1", "out_1", "count_1", "width_1", "multiplier_1"],
    ["weights_2", "bias_2", "out_2", "count_2", "width_2", "multiplier_2"],
    ["weights_3", "bias_3", "out_3", "count_3", "width_3", "multiplier_3"],
];
/// The most workgroup memory that `gemv.wgsl` keeps a row in. Sizes are rounded up to a third of it.
const STAGED_BYTES: usize = 18 << 10;
/// `gemv.wgsl` has wide teams until that gives more workgroups than this, which fill any GPU.
const ENOUGH_GROUPS: usize = 384;
/// The quads of the input that a thread loads at once.
const BATCH: usize = 4;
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
}

/// `x` times `weight`, with nothing merged around it.
pub fn bare(x: Value, weight: Weight, out: Value) -> Linear {
    let (segments, finish) = (vec![Segment { weight, bias: None }], Finish::Store(vec![out]));
    Linear { x, norm: None, precision: InputPrecision::Float, segments, finish }
}

/// An input row once it is narrowed: see `input.wgsl`.
#[derive(Clone, Copy)]
struct Input<'a> {
    linear: &'a Linear,
    narrowing: &'static str,
    quad_type: &'static str,
    quad_bytes: usize,
    chunks: usize,
    /// Chunks, with any padding.
    stride: usize,
    /// For each token.
    rows: usize,
}

impl Input<'_> {
    fn bytes(self) -> usize {
        self.stride * chunk_quads(self.linear.layout()) * self.quad_bytes
    }

    fn describe(self, launch: Launch) -> Launch {
        let launch = launch.set("narrowing", self.narrowing).set("quad_type", self.quad_type);
        launch.word("chunks", self.chunks).word("stride", self.stride)
    }

    /// Binds what the row is made from.
    fn sources(self, launch: Launch) -> Launch {
        let (Linear { x, norm, .. }, cols) = (self.linear, self.linear.segments[0].weight.cols);
        let launch = launch.quads("x", *x, cols).quads("norm", norm.map(|norm| norm.weight), cols);
        launch.set("BATCH", BATCH).word("cols", cols).float("eps", norm.map_or(0.0, |norm| norm.eps))
    }

    /// Binds where it waits for a later launch.
    fn rooms(self, launch: Launch, element: &'static str) -> Launch {
        let room = |name, bytes| Room { name, bytes: 0, row_bytes: self.rows * bytes };
        let launch = launch.room(room("quads", self.bytes()), element).room(room("factors_of_rows", 4), "f32");
        if self.narrowing == "chunk" { launch.room(room("steps", 4 * self.chunks), "f32") } else { launch }
    }
}

/// What one launch multiplies: some segments, each with one piece of its matrix.
struct Share {
    parts: Vec<(Segment, Piece)>,
    finish: Finish,
}

impl Share {
    /// The columns of the output that each part gives.
    fn count(piece: Piece) -> usize {
        if piece.weight.experts > 1 { piece.weight.rows } else { piece.count }
    }

    fn blocks(&self, block_slots: usize) -> usize {
        let counts = self.parts.iter().map(|&(_, piece)| Self::count(piece));
        match self.finish {
            Finish::Gate { .. } => counts.sum::<usize>().div_ceil(block_slots),
            Finish::Store(_) | Finish::Residual { .. } => counts.map(|count| count.div_ceil(block_slots)).sum(),
        }
    }

    /// Tells `product.wgsl` of it.
    fn bind(&self, launch: Launch, route: Route) -> Launch {
        let Piece { weight, first, count, .. } = self.parts[0].1;
        let (mut launch, outs) = match self.finish {
            Finish::Store(ref outs) => (launch.set("finish", "store"), outs.clone()),
            Finish::Gate { activation, out } => {
                (launch.set("finish", "gate").set("activation", activation_name(activation)), vec![out])
            }
            Finish::Residual { residual, out } => {
                (launch.set("finish", "residual").value("residual", residual), vec![out])
            }
        };
        for (index, (&(segment, piece), names)) in self.parts.iter().zip(SEGMENT_NAMES).enumerate() {
            let [weights, bias, out, count, width, multiplier] = names;
            launch = launch
                .bind(weights, View::Weights, Binding::Weights(piece))
                .value(bias, segment.bias)
                .value(out, outs.get(index).copied())
                .word(count, Self::count(piece))
                .word(width, piece.weight.rows)
                .float(multiplier, piece.weight.multiplier());
        }
        let biased = minijinja::Value::from_iter(self.parts.iter().map(|(segment, _)| segment.bias.is_some()));
        let (first_column, first_expert, experts) = if weight.experts > 1 { (0, first, count) } else { (first, 0, 1) };
        let launch = launch
            .reading(weight)
            .set("SEGMENTS", self.parts.len())
            .set("biased", biased)
            .word("first_column", first_column)
            .word("first_expert", first_expert)
            .word("experts", experts);
        match route {
            Route::None => launch.set("route", "none"),
            Route::Indexed(chosen) => launch.set("route", "indexed").value("chosen", chosen),
            Route::Grouped(grouping) => launch.set("route", "grouped").room(grouping.room(), "u32"),
        }
    }
}

impl Route {
    /// Output rows for each token.
    fn choices(self) -> usize {
        match self {
            Self::None => 1,
            Self::Indexed(chosen) | Self::Grouped(Grouping { chosen, .. }) => chosen.width,
        }
    }

    /// Gives `launch` a workgroup for each block of each tile, in the steps whose tokens are `within` a range.
    fn tiled(self, launch: Launch, tokens: usize, blocks: usize, within: RangeInclusive<usize>) -> Launch {
        let tiles = move |step: Step| match self {
            Self::None | Self::Indexed(_) => (step.rows * self.choices()).div_ceil(tokens),
            Self::Grouped(grouping) => grouping.tiles(step.rows),
        };
        let groups = move |step: Step| if within.contains(&step.rows) { blocks * tiles(step) } else { 0 };
        launch.set("TOKENS", tokens).per_step("tiles", tiles).groups(groups)
    }
}

impl Selector {
    /// The side of the cooperative matrices that run `linear`, if any do.
    pub(super) fn matrix_side(self, linear: &Linear) -> Option<usize> {
        let fits_f16 = match linear.layout() {
            Layout::Ternary(_) => linear.precision == InputPrecision::Int8 || linear.x.dtype == DType::I8,
            Layout::Dense(dtype) => dtype != DType::F32,
            Layout::Affine(_) => true,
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
            Route::Indexed(_) => (None, 1),
            Route::Grouped(grouping) => (grouping.side, grouping.tokens),
        };
        let input = self.input(linear, side.is_some())?;
        let is_staged = tokens == 1 && self.class != RowClass::Many && input.bytes() <= STAGED_BYTES;
        let mut launches = Vec::new();
        if !is_staged {
            let (prepare, rows) = (self.launch("prepare_input", linear.x), input.rows);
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
                // The product on matrices reads two quads at once.
                input.rooms(launch, if side.is_some() { "vec4u" } else { input.quad_type })
            };
            match side {
                Some(side) => launches.extend(self.gemm(launch, &share, route, side)),
                None => launches.push(self.gemv(launch, &share, route, tokens)),
            }
        }
        Some(launches)
    }

    fn input(self, linear: &Linear, on_matrices: bool) -> Option<Input<'_>> {
        let weight = linear.segments[0].weight;
        let (narrowing, is_bytes) = match (weight.layout, linear.precision) {
            (Layout::Ternary(_), InputPrecision::Int8) => ("row", true),
            (Layout::Dense(_) | Layout::Affine(_), InputPrecision::Int8) => return None,
            (_, InputPrecision::Float) if on_matrices => ("half", false),
            (Layout::Affine(_), InputPrecision::Float) if self.features.packed_dot => ("chunk", true),
            (Layout::Ternary(_), InputPrecision::Float) => {
                ("none", linear.x.dtype == DType::I8 && linear.norm.is_none())
            }
            (Layout::Dense(_) | Layout::Affine(_), InputPrecision::Float) => ("none", false),
        };
        // The padding spreads a transposed row's writes over the banks.
        let (quad_type, quad_bytes, padding) = match (on_matrices, is_bytes && self.features.packed_dot) {
            (true, _) => ("vec2u", 8, 0),
            (false, true) => ("u32", 4, 4),
            (false, false) => ("vec4f", 16, 4),
        };
        let (chunks, rows) = (chunks(weight), linear.x.width / weight.cols);
        Some(Input { linear, narrowing, quad_type, quad_bytes, chunks, stride: chunks + padding, rows })
    }

    /// One launch does it all, unless a matrix lies in pieces.
    fn shares(self, linear: &Linear) -> Option<Vec<Share>> {
        let with_pieces = |&segment: &Segment| {
            let pieces = pieces(segment.weight, self.features.binding_bytes)?;
            Some(Vec::from_iter(pieces.into_iter().map(|piece| (segment, piece))))
        };
        let segments = linear.segments.iter().map(with_pieces).collect::<Option<Vec<_>>>()?;
        Some(match &linear.finish {
            Finish::Store(outs) if segments.iter().any(|parts| parts.len() > 1) => {
                let alone = |part, out| Share { parts: vec![part], finish: Finish::Store(vec![out]) };
                segments
                    .iter()
                    .zip(outs)
                    .flat_map(|(parts, &out)| parts.iter().map(move |&it| alone(it, out)))
                    .collect()
            }
            finish @ (Finish::Store(_) | Finish::Gate { .. } | Finish::Residual { .. }) => {
                let parts = |index: usize| segments.iter().map(|parts| parts[index]).collect();
                (0..segments[0].len()).map(|index| Share { parts: parts(index), finish: finish.clone() }).collect()
            }
        })
    }

    fn gemv(self, launch: Launch, share: &Share, route: Route, tokens: usize) -> Launch {
        let blocks = |lanes: usize| share.blocks(4 * THREADS / lanes);
        // Tiles of many tokens fill the GPU by themselves, and neighbouring teams then share their loads of the input.
        let (least, enough) = if self.class == RowClass::Many { (8, 0) } else { (16, ENOUGH_GROUPS) };
        let mut lanes = chunks(share.parts[0].1.weight).next_power_of_two().clamp(LEAST_LANES, THREADS);
        while lanes > least && blocks(lanes) * route.choices() > enough {
            lanes /= 2;
        }
        let launch = launch.set("LEAST_LANES", LEAST_LANES).word("log_lanes", lanes.ilog2() as usize);
        route.tiled(launch, tokens, blocks(lanes), 1..=usize::MAX)
    }

    fn gemm(self, launch: Launch, share: &Share, route: Route, side: usize) -> Vec<Launch> {
        let (features, layout) = (self.features, share.parts[0].1.weight.layout);
        let shaped = |[tokens, slots]: [usize; 2], [down, across]: [usize; 2], within| {
            let chunks = (slots * 16 / chunk_quads(layout)).div_ceil(features.threads_for_subgroups(down * across));
            let launch =
                launch.clone().on_matrices(features, side, down * across).set("AHEAD", (CHUNKS_AHEAD / chunks).max(1));
            let launch = launch.set("BLOCK", slots).set("TEAMS_DOWN", down).set("TEAMS_ACROSS", across);
            route.tiled(launch, tokens, share.blocks(slots), within)
        };
        if let Route::Grouped(grouping) = route {
            return vec![shaped([grouping.tokens, 8 * side], [1, 4], 1..=usize::MAX)];
        }
        let has_room = features.shared_bytes >= 48 << 10 && features.threads_for_subgroups(8) <= features.most_threads;
        let (tile, teams) = if side == 16 && has_room { ([128; 2], [2, 4]) } else { ([64, 8 * side], [2; 2]) };
        vec![shaped([32, 4 * side], [2; 2], 1..=FEW_TOKENS), shaped(tile, teams, FEW_TOKENS + 1..=usize::MAX)]
    }
}

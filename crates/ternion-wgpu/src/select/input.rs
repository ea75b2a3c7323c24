//! The form in which a product takes its input.

use ternion_plan::{DType, InputPrecision, Layout, Linear, RowClass};

use super::Selector;
use super::layout::{chunk_quads, chunks, is_coded, runs};
use crate::features::THREADS;
use crate::launch::{Launch, Room};

/// The most quads of the input that a thread loads at once, or octets if it is narrowed by chunk.
const BATCH: usize = 4;

/// An input row once it is narrowed: see `input.wgsl` and `chunk_input.wgsl`.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    linear: &'a Linear,
    narrowing: &'static str,
    pub quad_type: &'static str,
    quad_bytes: usize,
    pub chunks: usize,
    /// Chunks, with any padding.
    stride: usize,
    /// For each token.
    pub rows: usize,
}

impl Input<'_> {
    pub fn is_by_chunk(self) -> bool {
        self.narrowing == "chunk"
    }

    /// With no padding.
    pub fn octets(self) -> usize {
        self.chunks * chunk_quads(self.linear.layout()) / 2
    }

    /// With any padding.
    fn quads(self) -> usize {
        self.stride * chunk_quads(self.linear.layout())
    }

    fn step_bytes(self) -> usize {
        if self.is_by_chunk() { self.stride * runs(self.linear.layout()) * 8 } else { 0 }
    }

    /// In workgroup memory.
    pub fn staged_bytes(self) -> usize {
        self.quads() * self.quad_bytes + self.step_bytes()
    }

    /// Has so many `threads` narrow `tokens` rows at once.
    fn narrowed_by(self, launch: Launch, tokens: usize, threads: usize) -> Launch {
        let octets = self.octets().div_ceil(threads).min(BATCH / tokens);
        launch.set("THREADS", threads).set("BATCH", if self.is_by_chunk() { octets } else { BATCH })
    }

    /// Likewise, into workgroup memory.
    pub fn staged(self, launch: Launch, tokens: usize, threads: usize) -> Launch {
        self.narrowed_by(launch, tokens, threads).set("STAGED_QUADS", tokens * self.quads())
    }

    pub fn describe(self, launch: Launch) -> Launch {
        let launch = launch.set("narrowing", self.narrowing).set("quad_type", self.quad_type);
        launch.set("VECTOR_QUADS", 16 / self.quad_bytes).word("chunks", self.chunks).word("stride", self.stride)
    }

    /// Binds what the row is made from.
    pub fn sources(self, launch: Launch) -> Launch {
        let (Linear { x, norm, .. }, cols) = (self.linear, self.linear.segments[0].weight.cols);
        let launch = launch.quads("x", *x, cols).quads("norm", norm.map(|norm| norm.weight), cols);
        launch.word("cols", cols).float("eps", norm.map_or(0.0, |norm| norm.eps))
    }

    /// Binds where it waits for a later launch.
    pub fn rooms(self, launch: Launch, element: &'static str) -> Launch {
        let room = |name, bytes| Room { name, bytes: 0, row_bytes: self.rows * bytes };
        let launch =
            launch.room(room("quads", self.quads() * self.quad_bytes), element).room(room("factors_of_rows", 4), "f32");
        if self.is_by_chunk() { launch.room(room("steps", self.step_bytes()), "vec2f") } else { launch }
    }
}

impl Selector {
    /// Narrows `input` into its rooms.
    pub(super) fn prepare_input(self, input: Input) -> Launch {
        let (layout, is_short) = (input.linear.layout(), self.class != RowClass::Many);
        let launch = self.hot_launch("prepare_input", input.linear.x).set("route", "none");
        let launch = input.sources(input.describe(launch));
        let launch = input.rooms(launch, if input.is_by_chunk() { "vec2u" } else { input.quad_type });
        // A short step has too few rows to fill a GPU. So they are cut up if nothing spans them, and otherwise get more threads.
        let is_cut = is_short && input.is_by_chunk() && input.linear.norm.is_none();
        let (rows, parts) = (input.rows, if is_cut { input.octets().div_ceil(THREADS) } else { 1 });
        let threads = if is_short && !is_cut { self.features.wide_threads() } else { THREADS };
        let launch = input.narrowed_by(launch, 1, threads);
        let launch = if is_cut { launch.set("BATCH", 1) } else { launch };
        launch
            .set("TOKENS", 1)
            .set("is_coded", is_coded(layout))
            .set("QUADS", chunk_quads(layout))
            .set("RUNS", runs(layout))
            .word("parts", parts)
            .groups(move |step| step.rows * rows * parts)
    }

    /// `None` if there is no kernel for its precision. So many rows are `joined` into one.
    pub(super) fn input(self, linear: &Linear, on_matrices: bool, joined: usize) -> Option<Input<'_>> {
        let weight = linear.segments[0].weight;
        let (narrowing, is_bytes) = match (weight.layout, linear.precision) {
            (Layout::Ternary(_), InputPrecision::Int8) if joined == 1 => ("row", true),
            (_, InputPrecision::Int8) => return None,
            (_, InputPrecision::Float) if on_matrices => ("half", false),
            (Layout::Affine(_), InputPrecision::Float) if self.features.packed_dot => ("chunk", true),
            (Layout::Ternary(_), InputPrecision::Float) => {
                ("none", linear.x.dtype == DType::I8 && linear.norm.is_none())
            }
            (Layout::Dense(_) | Layout::Affine(_) | Layout::Fp8(_), InputPrecision::Float) => ("none", false),
        };
        // The padding spreads a transposed row's writes over the banks.
        let (quad_type, quad_bytes, padding) = match (on_matrices, is_bytes && self.features.packed_dot) {
            (true, _) => ("vec2u", 8, 0),
            (false, true) => ("u32", 4, 4),
            (false, false) => ("vec4f", 16, 4),
        };
        let chunks = joined * chunks(weight);
        let rows = linear.x.width / weight.cols / joined;
        Some(Input { linear, narrowing, quad_type, quad_bytes, chunks, stride: chunks + padding, rows })
    }
}

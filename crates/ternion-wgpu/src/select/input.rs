//! The form in which a product takes its input.

use ternion_plan::{DType, InputPrecision, Layout, Linear};

use super::Selector;
use super::layout::{chunk_quads, chunks};
use crate::launch::{Launch, Room};

/// The quads of the input that a thread loads at once.
const BATCH: usize = 4;

/// An input row once it is narrowed: see `input.wgsl`.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    linear: &'a Linear,
    narrowing: &'static str,
    pub quad_type: &'static str,
    pub quad_bytes: usize,
    pub chunks: usize,
    /// Chunks, with any padding.
    stride: usize,
    /// For each token.
    pub rows: usize,
}

impl Input<'_> {
    pub fn bytes(self) -> usize {
        self.stride * chunk_quads(self.linear.layout()) * self.quad_bytes
    }

    pub fn describe(self, launch: Launch) -> Launch {
        let launch = launch.set("narrowing", self.narrowing).set("quad_type", self.quad_type);
        launch.set("VECTOR_QUADS", 16 / self.quad_bytes).word("chunks", self.chunks).word("stride", self.stride)
    }

    /// Binds what the row is made from.
    pub fn sources(self, launch: Launch) -> Launch {
        let (Linear { x, norm, .. }, cols) = (self.linear, self.linear.segments[0].weight.cols);
        let launch = launch.quads("x", *x, cols).quads("norm", norm.map(|norm| norm.weight), cols);
        launch.set("BATCH", BATCH).word("cols", cols).float("eps", norm.map_or(0.0, |norm| norm.eps))
    }

    /// Binds where it waits for a later launch.
    pub fn rooms(self, launch: Launch, element: &'static str) -> Launch {
        let room = |name, bytes| Room { name, bytes: 0, row_bytes: self.rows * bytes };
        let launch = launch.room(room("quads", self.bytes()), element).room(room("factors_of_rows", 4), "f32");
        if self.narrowing == "chunk" { launch.room(room("steps", 4 * self.chunks), "f32") } else { launch }
    }
}

impl Selector {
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

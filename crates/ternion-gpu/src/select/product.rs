//! Launches for products.

use ternion_plan::{ALIGNMENT, DType, Finish, InputPrecision, Layout, Linear, RowClass, Segment, Value, Weight};

use super::{Selector, WARP, activation_name};
use crate::launch::{Arg, GRID_AXIS_LIMIT, Launch, args};
use crate::packing::{COLUMN_MULTIPLE, padded};
use crate::source::{File, Source, kernel_file};
use crate::target::MatrixUnits;

/// Up to here a block of `ternary_gemv` can hold a token in registers while it quantizes it.
const WIDEST_SELF_QUANTIZED: usize = 12_288;
/// `Prepared` in `product.cuh`.
const PREPARED_BYTES: u64 = 8;

/// How `gemm.cu` divides its work.
struct Tiling {
    row_fragments: usize,
    token_fragments: usize,
    row_warps: usize,
    token_warps: usize,
    stages: usize,
}

const TALL: Tiling = Tiling { row_fragments: 4, token_fragments: 4, row_warps: 2, token_warps: 2, stages: 3 };
/// The same tile over twice the warps, for products that give a multiprocessor only a block or two.
const SHORT: Tiling = Tiling { row_fragments: 2, token_fragments: 4, row_warps: 4, token_warps: 2, stages: 4 };

impl Selector {
    pub(super) fn matmul(&self, x: Value, weight: Weight, out: Value) -> Option<Vec<Launch>> {
        let (segments, finish) = (vec![Segment { weight, bias: None }], Finish::Store(vec![out]));
        self.linear(&Linear { x, norm: None, precision: InputPrecision::Float, segments, finish })
    }

    pub(super) fn linear(&self, linear: &Linear) -> Option<Vec<Launch>> {
        let matrix_units = self.matrix_units.filter(|_| self.class == RowClass::Many);
        Some(match (linear.layout(), linear.precision) {
            (Layout::Ternary(_), InputPrecision::Int8) => {
                if let Some(units) = matrix_units {
                    self.tiled_product(linear, DType::I8, units)
                } else if self.class == RowClass::One && linear.x.width <= WIDEST_SELF_QUANTIZED {
                    vec![self.ternary_gemv(linear, false)]
                } else {
                    vec![self.prepare_input(linear, DType::I8), self.ternary_gemv(linear, true)]
                }
            }
            (Layout::Dense(_), InputPrecision::Int8) | (Layout::Affine(_), _) => return None,
            (Layout::Dense(dtype @ (DType::F16 | DType::BF16)), InputPrecision::Float) => matrix_units
                .map_or_else(|| vec![self.float_gemv(linear)], |units| self.tiled_product(linear, dtype, units)),
            (Layout::Dense(_) | Layout::Ternary(_), InputPrecision::Float) => vec![self.float_gemv(linear)],
        })
    }

    /// Where the narrowed rows start in the workspace. Their `Prepared` records come first.
    fn narrow_offset(&self, linear: &Linear) -> u64 {
        (self.capacity.rows(linear.x) as u64 * PREPARED_BYTES).next_multiple_of(ALIGNMENT)
    }

    fn prepare_input(&self, linear: &Linear, narrow: DType) -> Launch {
        let (x, offset) = (linear.x, self.narrow_offset(linear));
        // It stores no product, so one compilation serves every finish.
        let source =
            source(x, &Finish::Store(Vec::new()), &[kernel_file!("input_row.cuh"), kernel_file!("prepare_input.cu")]);
        let source = source.define("NORM", linear.norm.is_some()).define("INPUT", x.dtype).define("NARROW", narrow);
        let args =
            args![x, norm_weight(linear), Arg::Workspace(offset), Arg::Workspace(0), Arg::RowsOf(x), eps(linear)];
        let mut launch = Launch::per_row(source, "prepare_input", 256, x, args);
        launch.workspace_bytes = offset + (self.capacity.rows(x) * padded(x.width) * narrow.size()) as u64;
        launch
    }

    /// Aims at one block on each multiprocessor, since every block repeats the quantization.
    fn ternary_gemv(&self, linear: &Linear, prepared: bool) -> Launch {
        const MOST_WARPS: usize = 16;
        let x = linear.x;
        let warps_for = |rows| tiles(linear, rows).div_ceil(self.target.multiprocessors);
        let rows = [1, 2].into_iter().find(|&rows| warps_for(rows) <= MOST_WARPS).unwrap_or(4);
        // A thread holds at most 24 inputs.
        let least_warps = if prepared { 1 } else { x.width.div_ceil(24 * WARP) };
        let warps = warps_for(rows).min(MOST_WARPS).max(least_warps).max(4);

        let source = source(x, &linear.finish, &[kernel_file!("input_row.cuh"), kernel_file!("ternary_gemv.cu")])
            .define("NORM", linear.norm.is_some() && !prepared)
            .define("INPUT", if prepared { DType::I8 } else { x.dtype })
            .define("PREPARED", u8::from(prepared))
            .define("ROWS", rows)
            .define("WARPS", warps);
        let input = if prepared { Arg::Workspace(self.narrow_offset(linear)) } else { x.into() };
        let rest = args![input, norm_weight(linear), Arg::Workspace(0), Arg::RowsOf(x), eps(linear)];
        let blocks = tiles(linear, rows).div_ceil(warps);
        Launch::new(source, "ternary_gemv", warps * WARP, [product(linear), rest].concat(), move |sizes| {
            [blocks, sizes.rows(x).div_ceil(RowClass::FEW).min(GRID_AXIS_LIMIT)]
        })
    }

    fn float_gemv(&self, linear: &Linear) -> Launch {
        const WARPS: usize = 4;
        let (x, tokens) = (linear.x, if self.class == RowClass::One { 1 } else { 4 });
        // More rows to a warp share more of the input's loads, while there are warps enough to fill the device.
        let fills_device = |rows: &usize| tiles(linear, *rows) >= 12 * self.target.multiprocessors;
        let rows = [4 / matrices(linear), 2].into_iter().find(fills_device).unwrap_or(1);
        // Eight loads of weights in flight for each lane.
        let batch = (8 / (rows * matrices(linear))).min(x.width.div_ceil(8 * WARP)).min(8 / tokens);

        let source = source(x, &linear.finish, &[kernel_file!("float_gemv.cu")])
            .define("NORM", linear.norm.is_some())
            .define("INPUT", x.dtype)
            .define("WEIGHT", linear.layout())
            .define("ROWS", rows)
            .define("WARPS", WARPS)
            .define("TOKENS", tokens)
            .define("BATCH", batch);
        let args = [product(linear), args![x, norm_weight(linear), Arg::RowsOf(x), eps(linear)]].concat();
        let blocks = tiles(linear, rows).div_ceil(WARPS);
        Launch::new(source, "float_gemv", WARPS * WARP, args, move |sizes| {
            [blocks, sizes.rows(x).div_ceil(tokens).min(GRID_AXIS_LIMIT)]
        })
    }

    fn tiled_product(&self, linear: &Linear, narrow: DType, units: MatrixUnits) -> Vec<Launch> {
        let gemm = match units {
            MatrixUnits::TensorCores => self.gemm(linear),
            MatrixUnits::Wmma => self.gemm_wmma(linear),
        };
        vec![self.prepare_input(linear, narrow), gemm]
    }

    fn gemm(&self, linear: &Linear) -> Launch {
        let x = linear.x;
        let is_tall = tiles(linear, 128 / matrices(linear)) >= self.target.multiprocessors / 2;
        let Tiling { row_fragments, token_fragments, row_warps, token_warps, stages } =
            if is_tall { TALL } else { SHORT };
        let (slots, tile_tokens) = (16 * row_fragments * row_warps, 8 * token_fragments * token_warps);

        let source = source(x, &linear.finish, &[kernel_file!("tensor_core.cuh"), kernel_file!("gemm.cu")])
            .define("WEIGHT", linear.layout())
            .define("ROW_FRAGMENTS", row_fragments)
            .define("TOKEN_FRAGMENTS", token_fragments)
            .define("ROW_WARPS", row_warps)
            .define("TOKEN_WARPS", token_warps)
            .define("STAGES", stages);
        let mut launch = self.over_tiles(source, "gemm", row_warps * token_warps, linear, [slots, tile_tokens]);
        let slot_bytes = match linear.layout() {
            Layout::Ternary(_) => 32,
            Layout::Dense(_) | Layout::Affine(_) => 128,
        };
        launch.shared_bytes = stages * (128 * tile_tokens + slot_bytes * slots);
        launch
    }

    fn gemm_wmma(&self, linear: &Linear) -> Launch {
        const WARPS: usize = 4;
        const TILE_TOKENS: usize = 64;
        let source = source(linear.x, &linear.finish, &[kernel_file!("wmma.cuh"), kernel_file!("gemm_wmma.cu")]);
        let source = source.define("WEIGHT", linear.layout()).define("WARPS", WARPS).define("TILE_TOKENS", TILE_TOKENS);
        self.over_tiles(source, "gemm_wmma", WARPS, linear, [32 * WARPS, TILE_TOKENS])
    }

    /// A block for each tile of so many weight rows, counted over all matrices, by so many tokens.
    fn over_tiles(
        &self,
        source: Source,
        entry: &'static str,
        warps: usize,
        linear: &Linear,
        tile: [usize; 2],
    ) -> Launch {
        let (x, row_tiles) = (linear.x, tiles(linear, tile[0] / matrices(linear)));
        let rest = args![Arg::Workspace(self.narrow_offset(linear)), Arg::Workspace(0), Arg::RowsOf(x)];
        Launch::new(source, entry, warps * WARP, [product(linear), rest].concat(), move |sizes| {
            [row_tiles * sizes.rows(x).div_ceil(tile[1]), 1]
        })
    }
}

fn source(x: Value, finish: &Finish, files: &[File]) -> Source {
    let (finish, activation) = match *finish {
        Finish::Store(_) => ("Store", None),
        Finish::Gate { activation, .. } => ("Gate", Some(activation)),
        Finish::Residual { .. } => ("Residual", None),
    };
    Source::new(&[&[kernel_file!("product.cuh")], files].concat())
        .define("COLS", x.width)
        .define("COLUMN_MULTIPLE", COLUMN_MULTIPLE)
        .define("FINISH", finish)
        .define("ACTIVATION", activation_name(activation))
}

/// How many matrices each output draws on.
fn matrices(linear: &Linear) -> usize {
    linear.segments.len() / linear.outputs().len()
}

/// As `locate` in `product.cuh` counts them.
fn tiles(linear: &Linear, tile_rows: usize) -> usize {
    linear.outputs().iter().map(|out| out.width.div_ceil(tile_rows)).sum()
}

/// The fields of `Product` in `product.cuh`.
fn product(linear: &Linear) -> Vec<Arg> {
    let segment = |index: usize| match linear.segments.get(index) {
        Some(&Segment { weight, bias }) => {
            args![Arg::Weight(weight), bias, linear.outputs().get(index).copied(), weight.multiplier(), weight.rows]
        }
        None => args![Arg::NULL, Arg::NULL, Arg::NULL, 0.0, 0],
    };
    let residual = match linear.finish {
        Finish::Residual { residual, .. } => residual.into(),
        Finish::Store(_) | Finish::Gate { .. } => Arg::NULL,
    };
    (0..Linear::MAX_SEGMENTS).flat_map(segment).chain([residual]).collect()
}

fn norm_weight(linear: &Linear) -> Option<Value> {
    linear.norm.map(|norm| norm.weight)
}

fn eps(linear: &Linear) -> f32 {
    linear.norm.map_or(0.0, |norm| norm.eps)
}

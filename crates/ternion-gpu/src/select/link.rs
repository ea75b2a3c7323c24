//! How a product is divided as a link of `ring_gemv.cu`. `ring_link.cuh` says what the parts are.

use ternion_gpu_common::packing::{COLUMN_MULTIPLE, padded, row_bytes};
use ternion_plan::{DType, InputPrecision, Layout, RowClass, Value};

use super::chain::{self, WARPS};
use super::product::{Narrow, Product, Route};
use super::tiling::Span;
use super::{Selector, extras};
use crate::launch::{Arg, Argument, args, fields_of};
use crate::source::{Source, kernel_file};

/// The columns of the instruction.
pub const MOST_TOKENS: usize = 8;
/// Those of a piece.
pub const SLOTS: usize = 16;
/// Memory serves so long a run of a row at its full speed.
const RUN_BYTES: usize = 1400;
/// With longer ones, the ring would have only two stages.
const LONGEST_RUN_BYTES: usize = 2900;
/// Of a stage that has several pieces.
const MOST_STACKED_BYTES: usize = 28 << 10;
const MOST_PANELS: usize = 8;
/// Of a block. Each finisher's thread takes four.
const MOST_ADAPTED_ROWS: usize = 384;

/// One product of a chain.
#[derive(Clone)]
pub struct Link {
    pub source: Source,
    pub args: Vec<Argument>,
    pub x: Value,
    /// Whether its blocks wait for one another.
    pub is_cooperative: bool,
    pub room: Room,
    /// About how many a block fills, unless that depends on routing.
    pub stages: Option<usize>,
}

/// What a link needs of shared memory, in bytes.
#[derive(Clone, Copy, Default)]
pub struct Room {
    pub stage: usize,
    pub sums: usize,
    pub inputs: usize,
    pub panel_sums: usize,
}

/// A product, with what follows from its layout.
#[derive(Clone, Copy)]
struct Job<'a> {
    product: Product<'a>,
    tokens: usize,
    /// About how many tiles of tokens there are.
    across: usize,
    /// Whether no step has more than one.
    is_one_tile: bool,
    blocks: usize,
    narrow: DType,
    code_bytes: usize,
    scaling_bytes: usize,
}

#[derive(Clone, Copy)]
struct Division {
    piece_spans: usize,
    pieces: usize,
    panels: usize,
}

impl Selector {
    /// For tiles of so many `tokens`. `None` without tensor cores, for other layouts, or if a tile does not fit.
    pub(super) fn link(&self, product: Product<'_>, tokens: usize, follows_routed: bool) -> Option<Link> {
        let job = Job::new(self, product, tokens).filter(|_| extras::suit(product.linear, tokens))?;
        // The ring is to have most of shared memory.
        let most_input_bytes = self.target.shared_bytes / 3;
        let is_float_tile = job.is_one_tile && job.narrow != DType::I8;
        let has_panels = is_float_tile && !extras::needs_whole_input(product.linear);
        let with_runs = |run_bytes: usize, least_stages: usize| {
            let mut divisions = (1..=if has_panels { MOST_PANELS } else { 1 }).map(|it| job.divided(run_bytes, it));
            let division = divisions.find(|&it| job.room(it).inputs <= most_input_bytes)?;
            (chain::stages(self.target, job.room(division))? >= least_stages).then_some(division)
        };
        // Longer runs give each warp two spans between barriers. A chain's stages are all as large as its largest, so a
        // product that is soon over would only take room from its neighbours' weights.
        let is_long = matches!(product.linear.layout(), Layout::Dense(_))
            || is_float_tile && !job.is_adapted() && product.row_tiles(SLOTS / product.matrices()) > job.blocks;
        let long = with_runs(2 * RUN_BYTES, 3).filter(|_| is_long);
        let division = long.or_else(|| with_runs(RUN_BYTES, 2)).filter(|&it| job.takes_adapters(it))?;
        Some(job.link(division, follows_routed))
    }
}

impl<'a> Job<'a> {
    fn new(selector: &Selector, product: Product<'a>, tokens: usize) -> Option<Self> {
        let layout = product.linear.layout();
        let packed = |narrow| {
            let span = Span::new(layout, Narrow::Of(narrow));
            (narrow, span.code_bytes, span.scaling_bytes)
        };
        let (narrow, code_bytes, scaling_bytes) = match (layout, product.linear.precision, product.route) {
            // Each expert's rows have scales of their own.
            (Layout::Fp8(fp8), _, Route::Mixed(..)) if !fp8.blocked => return None,
            (Layout::Dense(dtype @ (DType::F16 | DType::BF16)), InputPrecision::Float, _) => {
                (dtype, COLUMN_MULTIPLE * dtype.size(), 0)
            }
            (Layout::Affine(_) | Layout::Fp8(_), InputPrecision::Float, _) => packed(DType::F16),
            (Layout::Ternary(_), InputPrecision::Int8, Route::Unrouted) => packed(DType::I8),
            (Layout::Dense(_) | Layout::Ternary(_) | Layout::Affine(_) | Layout::Fp8(_), ..) => return None,
        };
        let across = match product.route {
            Route::Unrouted => selector.class.least().div_ceil(tokens),
            Route::Mixed(..) => selector.class.least(),
            Route::Indexed { .. } | Route::Choosing(_) => selector.class.least() * product.chosen(),
            Route::Grouped(_) => product.linear.segments[0].weight.experts,
        };
        let blocks = selector.target.multiprocessors;
        let is_one_tile = matches!(product.route, Route::Unrouted) && selector.class != RowClass::Many;
        let job = Self { product, tokens, across, is_one_tile, blocks, narrow, code_bytes, scaling_bytes };
        selector.has_tensor_cores().then_some(job)
    }

    fn is_adapted(self) -> bool {
        !self.product.linear.extras.adapters.is_empty()
    }

    /// Each inner column needs a block, and the finishers hold the terms of all their block's rows at once.
    fn takes_adapters(self, division: Division) -> bool {
        let tile_rows = self.tile_rows(division);
        let has_blocks = extras::ranks(self.product.linear) <= self.blocks;
        !self.is_adapted() || has_blocks && self.most_tiles(division) * tile_rows <= MOST_ADAPTED_ROWS
    }

    /// The tiles whose sums a block keeps until later.
    fn kept_tiles(self, division: Division) -> usize {
        if division.panels > 1 || self.is_adapted() { self.most_tiles(division) } else { 0 }
    }

    fn row_spans(self) -> usize {
        padded(self.product.cols()) / COLUMN_MULTIPLE
    }

    fn is_mixed(self) -> bool {
        matches!(self.product.route, Route::Mixed(..))
    }

    /// The matrices that lie side by side.
    fn sides(self) -> usize {
        if self.is_mixed() { self.product.chosen() } else { 1 }
    }

    /// A piece has up to about `run_bytes` of each row.
    fn divided(self, run_bytes: usize, panels: usize) -> Division {
        let usual = 1 << (run_bytes / (self.code_bytes + self.scaling_bytes)).max(4).ilog2();
        let spans = self.row_spans().div_ceil(panels);
        // Each piece's scalings start on a 16-byte chunk.
        let multiple = 16 >> (self.scaling_bytes | 16).trailing_zeros();
        let piece_spans = match panels {
            1 if 2 * spans <= 3 * usual && spans * (self.code_bytes + self.scaling_bytes) <= LONGEST_RUN_BYTES => spans,
            _ => spans.div_ceil(spans.div_ceil(usual)).next_multiple_of(multiple),
        };
        // Shorter rows go several to a stage, which keeps more warps busy but shares the tiles out less evenly.
        let divisions = [1, 2, 4].map(|pieces| Division { piece_spans, pieces, panels });
        let is_small = |it: &Division| it.pieces == 1 || self.room(*it).stage <= MOST_STACKED_BYTES;
        divisions.into_iter().filter(is_small).min_by_key(|&it| self.cycles(it)).unwrap_or(divisions[0])
    }

    /// A model of the time that a block multiplies for. It only has to rank the divisions.
    fn cycles(self, division: Division) -> usize {
        const STAGE_CYCLES: usize = 100;
        const TILE_CYCLES: usize = 150;
        let span_cycles = if self.narrow == DType::I8 { 120 } else { 400 };
        let steps = self.steps(division);
        let turns = (steps * division.piece_spans).div_ceil(WARPS / division.pieces);
        self.most_tiles(division) * (steps * STAGE_CYCLES + turns * span_cycles + TILE_CYCLES)
    }

    fn tile_rows(self, division: Division) -> usize {
        SLOTS / self.product.matrices() * if self.is_mixed() { 1 } else { division.pieces }
    }

    /// Those of one block.
    fn most_tiles(self, division: Division) -> usize {
        (self.across * self.product.row_tiles(self.tile_rows(division))).div_ceil(self.blocks)
    }

    fn steps(self, Division { piece_spans, pieces, panels }: Division) -> usize {
        (self.sides() * self.row_spans().div_ceil(piece_spans)).div_ceil(if self.is_mixed() { pieces } else { panels })
    }

    /// Whether codes are multiplied as they are. See `ring_sums.cuh`.
    fn is_by_units(self) -> bool {
        matches!(self.product.linear.layout(), Layout::Affine(_)) && self.tokens <= 2 || self.is_in_pairs()
    }

    /// With eight tokens, scaling the weights is quicker.
    fn is_in_pairs(self) -> bool {
        matches!(self.product.linear.layout(), Layout::Affine(affine) if affine.group >= 64)
            && (2..=4).contains(&self.tokens)
    }

    /// The rows that one copy takes, and the bytes from one to the next. See `ring_link.cuh`.
    fn run(self, Division { piece_spans, .. }: Division) -> (usize, usize) {
        /// Below this, copying the rows in pairs costs more than sharing some banks.
        const SHORT_BYTES: usize = 640;
        if piece_spans < self.row_spans() {
            return (1, (piece_spans * self.code_bytes + (piece_spans * self.scaling_bytes).next_multiple_of(16)) | 16);
        }
        let bytes = row_bytes(self.product.linear.layout(), self.product.cols());
        let is_spread = bytes % 32 == 16 || bytes < SHORT_BYTES && !bytes.is_multiple_of(128);
        (if is_spread { SLOTS } else { 2 }, bytes)
    }

    /// The kernel checks these against its structs.
    fn room(self, division: Division) -> Room {
        let Division { piece_spans, pieces, panels } = division;
        let (run_rows, slot_bytes) = self.run(division);
        let (columns, term_bytes) = match self.product.linear.layout() {
            Layout::Affine(_) if self.is_in_pairs() => (self.tokens, 16),
            Layout::Affine(affine) if self.is_by_units() => (self.tokens, 8 * COLUMN_MULTIPLE / affine.group.min(32)),
            Layout::Affine(_) | Layout::Fp8(_) => (self.tokens, 8),
            Layout::Dense(_) => (self.tokens.max(2), 4),
            Layout::Ternary(_) => (self.tokens, 0),
        };
        let spans = if panels > 1 { self.steps(division) * piece_spans } else { self.sides() * self.row_spans() };
        let column_bytes = spans * (COLUMN_MULTIPLE * self.narrow.size() + term_bytes) + 64;
        let tile_sums = self.tokens * SLOTS * pieces * size_of::<f32>();
        Room {
            stage: pieces * SLOTS * (slot_bytes + if run_rows == 2 { 8 } else { 0 }),
            sums: WARPS * (columns * (SLOTS + 4) + 2) * size_of::<f32>(),
            inputs: (columns * column_bytes + 8 * WARPS).next_multiple_of(16)
                + extras::staged_bytes(self.product.linear),
            panel_sums: self.kept_tiles(division) * tile_sums + extras::inner_bytes(self.product.linear),
        }
    }

    fn link(self, division: Division, follows_routed: bool) -> Link {
        let (product, x) = (self.product, self.product.linear.x);
        let files = [
            kernel_file!("input_row.cuh"),
            kernel_file!("quarter.cuh"),
            kernel_file!("ring_link.cuh"),
            kernel_file!("ring_fetch.cuh"),
            kernel_file!("ring_rotation.cuh"),
            kernel_file!("ring_adapters.cuh"),
            kernel_file!("ring_input.cuh"),
            kernel_file!("ring_sums.cuh"),
            kernel_file!("ring_finish.cuh"),
        ];
        let (run_rows, slot_bytes) = self.run(division);
        let source = extras::define(product.source(&files), product.linear)
            .define("RUN_ROWS", run_rows)
            .define("SLOT_BYTES", slot_bytes)
            .define("NORM", product.linear.norm.is_some())
            .define("INPUT", x.dtype)
            .define("NARROW", self.narrow)
            .define("FOLLOWS_ROUTED", follows_routed)
            .define("TOKENS", self.tokens)
            .define("ONE_TILE", self.is_one_tile)
            .define("BY_UNITS", u8::from(self.is_by_units()))
            .define("IN_PAIRS", self.is_in_pairs())
            .define("PIECE_SPANS", division.piece_spans)
            .define("PIECES", division.pieces)
            .define("PANELS", division.panels)
            .define("MOST_TILES", self.kept_tiles(division));
        let ([norm, eps], row_tiles) = (product.norm(), product.row_tiles(self.tile_rows(division)));
        let own = args![x, norm, tokens: Arg::RowsOf(x), row_tiles, eps, padding: 0];
        let args = product.args([extras::args(product.linear), own].concat());
        let is_unrouted = matches!(product.route, Route::Unrouted);
        let stages = is_unrouted.then(|| self.most_tiles(division) * division.panels * self.steps(division));
        Link {
            source,
            args: fields_of("links", args),
            x,
            stages,
            is_cooperative: self.is_adapted(),
            room: self.room(division),
        }
    }
}

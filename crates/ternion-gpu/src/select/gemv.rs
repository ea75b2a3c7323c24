//! Launches for products of few tokens with ternary, FP8 or float weights.

use ternion_plan::{DType, Layout, RowClass};

use super::product::{Product, Route};
use super::{Selector, WARP};
use crate::launch::{Arg, GRID_AXIS_LIMIT, Launch, args};
use crate::source::kernel_file;
use crate::target::Family;

/// The tokens that a kernel without matrix instructions takes together, if they are few or share an expert.
pub const TILE_TOKENS: usize = 4;

impl Selector {
    /// What `launch` makes for each size of tile. Up to eight rows are one tile, so that they read each weight once.
    pub(super) fn in_tiles(&self, product: Product<'_>, launch: impl Fn(usize) -> Launch) -> Vec<Launch> {
        let x = product.linear.x;
        match self.class {
            RowClass::One => vec![launch(1)],
            RowClass::Few if matches!(product.route, Route::Unrouted) => vec![
                launch(TILE_TOKENS).only_for(x, 0..=TILE_TOKENS),
                launch(RowClass::FEW).only_for(x, TILE_TOKENS + 1..=usize::MAX),
            ],
            RowClass::Few | RowClass::Many => vec![launch(RowClass::FEW)],
        }
    }

    /// Aims at one block on each multiprocessor, since every block repeats the quantization.
    pub(super) fn ternary_gemv(&self, product: Product<'_>, prepared: bool) -> Launch {
        const MOST_WARPS: usize = 16;
        let x = product.linear.x;
        let warps_for = |rows| product.row_tiles(rows).div_ceil(self.target.multiprocessors);
        let rows = [1, 2].into_iter().find(|&rows| warps_for(rows) <= MOST_WARPS).unwrap_or(4);
        // A thread holds at most 24 inputs.
        let least_warps = if prepared { 1 } else { x.width.div_ceil(24 * WARP) };
        let warps = warps_for(rows).min(MOST_WARPS).max(least_warps).max(4);
        // On AMD's GPUs a lone token's weights come in loads of 16 bytes, so each of a warp's rows has its own lanes. A few
        // tokens are read from memory and not from the LDS, and there a lane's rows must share those loads.
        let takes_wide_loads = matches!(self.target.family, Family::Amd { .. }) && !prepared;
        let (team, rows, run) = if takes_wide_loads { (WARP / rows, 1, 4) } else { (WARP, rows, 1) };

        let source = product
            .source(&[kernel_file!("input_row.cuh"), kernel_file!("ternary_gemv.cu")])
            .define("NORM", product.linear.norm.is_some() && !prepared)
            .define("INPUT", if prepared { DType::I8 } else { x.dtype })
            .define("PREPARED", u8::from(prepared))
            .define("TEAM", team)
            .define("ROWS", rows)
            .define("RUN", run)
            .define("WARPS", warps);
        let ([narrow, records], [norm, eps]) = (self.prepared_offsets(product).map(Arg::Workspace), product.norm());
        let input = if prepared { narrow } else { x.into() };
        let args = product.args(args![x: input, norm, prepared: records, tokens: Arg::RowsOf(x), eps]);
        let blocks = product.row_tiles(rows).div_ceil(warps * WARP / team);
        Launch::new(source, "ternary_gemv", warps * WARP, args, move |sizes| {
            [blocks, sizes.rows(x).div_ceil(RowClass::FEW).min(GRID_AXIS_LIMIT)]
        })
    }

    /// `None` unless there is one token, whose input fits in a block's registers.
    pub(super) fn fp8_gemv(&self, product: Product<'_>) -> Option<Launch> {
        /// Those that a warp loads at once.
        const RUN_COLS: usize = 16 * WARP;
        let all_runs = product.cols().div_ceil(RUN_COLS);
        if self.class != RowClass::One || !matches!(product.route, Route::Unrouted) || !(2..=64).contains(&all_runs) {
            return None;
        }
        let runs = all_runs.div_ceil(16);
        let warps = all_runs.div_ceil(runs);
        // Small blocks share a multiprocessor, where one's loads go on while another adds up its sums.
        let (loads, resident) = if warps <= 8 { (4, 32 / warps) } else { (8, 1) };
        let rows = (loads / runs.next_power_of_two() / product.matrices()).max(1);
        let x = product.linear.x;
        let source = product
            .source(&[kernel_file!("fp8_gemv.cu")])
            .define("NORM", product.linear.norm.is_some())
            .define("INPUT", x.dtype)
            .define("WARPS", warps)
            .define("ROWS", rows);
        let ([norm, eps], tiles) = (product.norm(), product.row_tiles(rows));
        let blocks = tiles.min(resident * self.target.multiprocessors);
        let args = product.args(args![x, norm, tiles, eps]);
        Some(Launch::new(source, "fp8_gemv", warps * WARP, args, move |sizes| [blocks * sizes.rows(x), 1]))
    }

    /// For tiles of so many `tokens`, unless the product's routes say otherwise.
    pub(super) fn float_gemv(&self, product: Product<'_>, tokens: usize) -> Launch {
        const WARPS: usize = 4;
        let x = product.linear.x;
        let matrices = product.matrices();
        let tokens = product.tile_tokens(tokens);
        // More rows to a warp share more of the input's loads, while there are warps enough to fill the device.
        let fills_device =
            |rows: &usize| product.row_tiles(*rows) * product.chosen() >= 12 * self.target.multiprocessors;
        let rows = [4 / matrices, 2].into_iter().find(fills_device).unwrap_or(1);
        // Eight loads of weights in flight for each lane. FP8 is widened once for all tokens, which takes registers.
        let is_widened = matches!(product.linear.layout(), Layout::Fp8(_)) && tokens > 1;
        let most = if is_widened { 1 } else { 8 / tokens };
        let batch = (8 / (rows * matrices)).min(product.cols().div_ceil(8 * WARP)).min(most);

        let source = product
            .source(&[kernel_file!("octet.cuh"), kernel_file!("float_gemv.cu")])
            .define("NORM", product.linear.norm.is_some())
            .define("INPUT", x.dtype)
            .define("ROWS", rows)
            .define("WARPS", WARPS)
            .define("TOKENS", tokens)
            .define("BATCH", batch);
        let ([norm, eps], token_tiles) = (product.norm(), product.token_tiles(tokens));
        let blocks = product.row_tiles(rows).div_ceil(WARPS);
        Launch::new(
            source,
            "float_gemv",
            WARPS * WARP,
            product.args(args![x, norm, tokens: Arg::RowsOf(x), eps]),
            move |sizes| [blocks, token_tiles(sizes).min(GRID_AXIS_LIMIT)],
        )
    }
}

//! The launch for a product of few tokens with affine weights.

use ternion_plan::Affine;

use super::product::{Product, Route};
use super::{Selector, WARP};
use crate::launch::{Arg, GRID_AXIS_LIMIT, Launch, args};
use crate::source::kernel_file;

/// `UNIT_COLS` in `affine.cuh`.
const UNIT_COLS: usize = 32;
/// Left for the kernel's static shared memory.
const STATIC_BYTES: usize = 1 << 10;

/// For tiles of so many `tokens`, unless the product's routes say otherwise. `affine` is its layout.
pub fn launch(selector: &Selector, product: Product<'_>, affine: Affine, tokens: usize) -> Launch {
    let x = product.linear.x;
    let multiprocessors = selector.target.multiprocessors;
    let (units, tiles_per_token) = match product.route {
        Route::Unrouted => (product.cols() / UNIT_COLS, 1),
        Route::Indexed { .. } | Route::Choosing(_) | Route::Grouped(_) => {
            (product.cols() / UNIT_COLS, product.chosen())
        }
        Route::Mixed(..) => (x.width / UNIT_COLS, 1),
    };
    let tokens = product.tile_tokens(tokens);

    // Every block repeats the rounding of the input, so there are only enough of them to hide the memory's latency.
    let warps = 8;
    let resident = 2 * multiprocessors;
    let team = [32, 16].into_iter().find(|&team| units.next_multiple_of(team) * 8 <= units * 9).unwrap_or(8);
    let teams = warps * WARP / team;
    // More rows to a team share more of the input's loads, while there are teams enough to fill the device.
    let fills_device = |rows: &usize| product.row_tiles(*rows) * tiles_per_token * 4 >= 3 * resident * teams;
    let most_rows = (4 / product.matrices()).min(team / tokens).max(1);
    let rows = [4, 2].into_iter().filter(|&rows| rows <= most_rows).find(fills_device).unwrap_or(1);
    let words_in_flight = if tokens == 1 { 32 } else { 16 };
    let steps = units.div_ceil(team);
    let most = (words_in_flight / (affine.bits.max(4) * rows * product.matrices())).clamp(1, 16 / tokens);
    let batch = steps.div_ceil(steps.div_ceil(most));

    // `FixedInput` in the kernel, for each token.
    let held_bytes = |units: usize| tokens * (64 * (units + 2) + 8 * affine.unit_groups() * units).next_multiple_of(16);
    let room = selector.target.shared_bytes - STATIC_BYTES;
    // Blocks that stop for each panel need others beside them.
    let mut panels = (1..steps.div_ceil(batch)).rev().map(|batches| batches * batch * team);
    let in_panels = panels.find(|&units| 2 * held_bytes(units) <= room).unwrap_or(batch * team);
    let panel_units = if held_bytes(units) <= room { units } else { in_panels };

    let source = product
        .source(&[kernel_file!("affine_gemv.cu")])
        .define("NORM", product.linear.norm.is_some())
        .define("INPUT", x.dtype)
        .define("TOKENS", tokens)
        .define("WARPS", warps)
        .define("TEAM", team)
        .define("ROWS", rows)
        .define("BATCH", batch)
        .define("PANEL_UNITS", panel_units);
    let ([norm, eps], tiles, token_tiles) = (product.norm(), product.row_tiles(rows), product.token_tiles(tokens));
    let args = product.args(args![x, norm, tokens: Arg::RowsOf(x), tiles, eps]);
    let mut launch = Launch::new(source, "affine_gemv", warps * WARP, args, move |sizes| {
        let across = token_tiles(sizes).min(GRID_AXIS_LIMIT);
        [tiles.div_ceil(teams).min((resident / across.max(1)).max(1)), across]
    });
    launch.shared_bytes = held_bytes(panel_units);
    launch
}

//! Launches for products on matrix instructions.

use ternion_plan::Layout;

use super::product::Product;
use super::{Selector, WARP};
use crate::launch::{Arg, Launch, args};
use crate::packing::COLUMN_MULTIPLE;
use crate::source::{Source, kernel_file};
use crate::target::MatrixUnits;

/// The tokens that a block takes together.
pub const TILE_TOKENS: usize = 64;

/// How `gemm.cu` divides its work.
struct Tiling {
    row_fragments: usize,
    row_warps: usize,
    token_warps: usize,
    stages: usize,
}

const TALL: Tiling = Tiling { row_fragments: 4, row_warps: 2, token_warps: 2, stages: 3 };
/// The same tile over twice the warps, for products that give a multiprocessor only a block or two.
const SHORT: Tiling = Tiling { row_fragments: 2, row_warps: 4, token_warps: 2, stages: 4 };

/// It reads what `prepare_input` wrote.
pub fn launch(selector: &Selector, product: Product<'_>, units: MatrixUnits) -> Launch {
    match units {
        MatrixUnits::TensorCores => on_tensor_cores(selector, product),
        MatrixUnits::Wmma => {
            const WARPS: usize = 4;
            let source = product.source(&[kernel_file!("wmma.cuh"), kernel_file!("gemm_wmma.cu")]);
            let source = source.define("WARPS", WARPS).define("TILE_TOKENS", TILE_TOKENS);
            over_tiles(selector, product, source, "gemm_wmma", WARPS, 32 * WARPS)
        }
    }
}

fn on_tensor_cores(selector: &Selector, product: Product<'_>) -> Launch {
    let is_tall = product.row_tiles(128 / product.matrices()) >= selector.target.multiprocessors / 2;
    // The bytes that a stage holds of each token, and of each weight row.
    let (tiling, token_bytes, slot_bytes) = match product.linear.layout() {
        Layout::Ternary(_) => (if is_tall { TALL } else { SHORT }, 128, 32),
        Layout::Dense(_) => (if is_tall { TALL } else { SHORT }, 128, 128),
        // Each warp takes all the tokens, so that no weight is unpacked twice.
        Layout::Affine(affine) => {
            let scalings = COLUMN_MULTIPLE / affine.group * 2 * affine.scales.size();
            let tiling = Tiling { row_fragments: 2, row_warps: 4, token_warps: 1, stages: 3 };
            (tiling, 256, 16 * (affine.bits | 1) + scalings)
        }
    };
    let Tiling { row_fragments, row_warps, token_warps, stages } = tiling;
    let slots = 16 * row_fragments * row_warps;
    let stage_bytes = token_bytes * TILE_TOKENS + slot_bytes * slots;
    let stages = stages.min(selector.target.shared_bytes / stage_bytes);

    let source = product
        .source(&[kernel_file!("tensor_core.cuh"), kernel_file!("gemm.cu")])
        .define("ROW_FRAGMENTS", row_fragments)
        .define("TOKEN_FRAGMENTS", TILE_TOKENS / (8 * token_warps))
        .define("ROW_WARPS", row_warps)
        .define("TOKEN_WARPS", token_warps)
        .define("STAGES", stages);
    let mut launch = over_tiles(selector, product, source, "gemm", row_warps * token_warps, slots);
    launch.shared_bytes = stages * stage_bytes;
    launch
}

/// A block for each tile of tokens and of `slots` weight rows, counted over all matrices.
fn over_tiles(
    selector: &Selector,
    product: Product<'_>,
    source: Source,
    entry: &'static str,
    warps: usize,
    slots: usize,
) -> Launch {
    let (row_tiles, token_tiles) = (product.row_tiles(slots / product.matrices()), product.token_tiles(TILE_TOKENS));
    let [narrow, records] = selector.prepared_offsets(product).map(Arg::Workspace);
    let args = product.args(args![narrow, records, Arg::RowsOf(product.linear.x)]);
    Launch::new(source, entry, warps * WARP, args, move |sizes| [row_tiles * token_tiles(sizes), 1])
}

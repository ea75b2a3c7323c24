//! Launches for products on matrix instructions.

use std::ops::RangeInclusive;

use ternion_gpu_common::packing::{self, padded};
use ternion_plan::{Layout, RowClass, Sizes};

use super::product::{Product, Route};
use super::{COUNTERS, Selector, WARP};
use crate::launch::{Arg, Launch, args};
use crate::source::kernel_file;
use crate::target::MatrixUnits;

/// For a kernel's static shared memory, for aligning the rest, and for what the driver keeps with each block.
const SPARE_SHARED_BYTES: usize = 4 << 10;

/// The tokens that a block takes together, and the steps that it does so in, by their tokens.
pub struct Band {
    pub tile: usize,
    pub tokens: RangeInclusive<usize>,
}

/// The bands of one class of rows. A token takes `chosen` of `experts` matrices, so each matrix meets only some.
pub fn bands(units: MatrixUnits, class: RowClass, [chosen, experts]: [usize; 2]) -> Vec<Band> {
    // Each tile, and the most tokens that a matrix may expect for it to be the choice.
    let tiles: &[(usize, usize)] = match units {
        MatrixUnits::Wmma => &[(64, 0)],
        MatrixUnits::TensorCores | MatrixUnits::Warpgroups if class == RowClass::Few => &[(16, 0)],
        MatrixUnits::TensorCores | MatrixUnits::Warpgroups if experts > 1 => &[(16, 10), (64, 160), (128, 0)],
        MatrixUnits::TensorCores | MatrixUnits::Warpgroups => &[(32, 32), (64, 64), (128, 0)],
    };
    let tiles: Vec<_> = tiles.iter().filter(|&&(tile, _)| tile <= 64 || units == MatrixUnits::Warpgroups).collect();
    let mut least = 0;
    let band = |(index, &&(tile, expected)): (usize, &&(usize, usize))| {
        let most = if index + 1 == tiles.len() { usize::MAX } else { expected * experts / chosen };
        Band { tile, tokens: std::mem::replace(&mut least, most.saturating_add(1))..=most }
    };
    tiles.iter().enumerate().map(band).collect()
}

/// It reads what `prepare_input` wrote, which takes `prepared_bytes` of the workspace.
pub fn launch(
    selector: &Selector,
    product: Product<'_>,
    units: MatrixUnits,
    tile: usize,
    prepared_bytes: u64,
) -> Launch {
    match units {
        MatrixUnits::TensorCores => on_tensor_cores(selector, product, false, tile, prepared_bytes),
        MatrixUnits::Warpgroups => on_tensor_cores(selector, product, true, tile, prepared_bytes),
        MatrixUnits::Wmma => {
            const WARPS: usize = 4;
            let source = product.source(&[kernel_file!("wmma.cuh"), kernel_file!("gemm_wmma.cu")]);
            let source = source.define("WARPS", WARPS).define("TILE_TOKENS", tile);
            let row_tiles = product.row_tiles(32 * WARPS / product.matrices());
            let token_tiles = product.token_tiles(tile);
            let [narrow, records] = selector.prepared_offsets(product).map(Arg::Workspace);
            let args = product.args(args![x: narrow, prepared: records, tokens: Arg::RowsOf(product.linear.x)]);
            Launch::new(source, "gemm_wmma", WARPS * WARP, args, move |sizes| [row_tiles * token_tiles(sizes), 1])
        }
    }
}

/// How `gemm.cu` divides its work.
struct Tiling {
    row_fragments: usize,
    row_warps: usize,
    token_warps: usize,
    /// The blocks that are to share a multiprocessor, if they fit with the fewest stages.
    resident: usize,
}

fn tiling(selector: &Selector, product: Product<'_>, warpgroups: bool, tile: usize) -> Tiling {
    let usual = Tiling { row_fragments: 1, row_warps: 8, token_warps: 1, resident: 2 };
    let is_tall = product.row_tiles(128 / product.matrices()) >= selector.target.multiprocessors / 2;
    match product.linear.layout() {
        // Experts with few tokens each make many short blocks, and one's start and end hide behind the others.
        _ if tile == 16 && matches!(product.route, Route::Grouped(_)) => Tiling { resident: 3, ..usual },
        _ if warpgroups || tile <= 32 => usual,
        // Each warp takes all the tokens, so that no weight is unpacked twice.
        Layout::Affine(_) => Tiling { row_fragments: 2, row_warps: 4, ..usual },
        Layout::Dense(_) | Layout::Ternary(_) if is_tall => {
            Tiling { row_fragments: 4, row_warps: 2, token_warps: 2, resident: 3 }
        }
        Layout::Dense(_) | Layout::Ternary(_) => Tiling { row_fragments: 2, row_warps: 4, token_warps: 2, ..usual },
    }
}

fn on_tensor_cores(
    selector: &Selector,
    product: Product<'_>,
    warpgroups: bool,
    tile: usize,
    prepared_bytes: u64,
) -> Launch {
    let Tiling { row_fragments, row_warps, token_warps, resident } = tiling(selector, product, warpgroups, tile);
    // What a stage holds: its columns, the bytes of each token, and those of each weight row.
    let (step_cols, token_bytes, slot_bytes) = match product.linear.layout() {
        Layout::Ternary(_) => (128, 128, 32),
        Layout::Dense(_) => (64, 128, 128),
        Layout::Affine(affine) => (128, 256, packing::stage_bytes(affine)),
    };
    let slots = 16 * row_fragments * row_warps;
    let steps = padded(product.cols()) / step_cols;
    let stage_bytes = (token_bytes * tile + slot_bytes * slots).next_multiple_of(1024);
    let room = selector.target.shared_bytes / resident - SPARE_SHARED_BYTES;
    let stages = (room / stage_bytes).clamp(2 + usize::from(warpgroups), 8);

    let common = [kernel_file!("arrival.cuh"), kernel_file!("tensor_core.cuh"), kernel_file!("gemm_stage.cuh")];
    let kernel = [kernel_file!("gemm_fetch.cuh"), kernel_file!("gemm_results.cuh"), kernel_file!("gemm.cu")];
    let step: &[_] = match warpgroups {
        true => &[kernel_file!("warpgroup.cuh"), kernel_file!("gemm_warpgroup.cuh")],
        false => &[kernel_file!("gemm_warp.cuh")],
    };
    let source = product
        .source(&[&common[..], step, &kernel].concat())
        .define("ROW_FRAGMENTS", row_fragments)
        .define("TOKEN_FRAGMENTS", tile / (8 * token_warps))
        .define("ROW_WARPS", row_warps)
        .define("TOKEN_WARPS", token_warps)
        .define("STAGES", stages);

    let row_tiles = product.row_tiles(slots / product.matrices());
    let token_tiles = product.token_tiles(tile);
    let most_blocks = COUNTERS.min(2 * selector.target.multiprocessors);
    // A split must have steps enough to pay for writing its sums and reading them back.
    let most_splits = (steps / 4).clamp(1, 8);
    let grid = move |sizes: &Sizes| {
        let tiles = row_tiles * token_tiles(sizes);
        [tiles, (most_blocks / tiles.max(1)).clamp(1, most_splits)]
    };
    let [narrow, records] = selector.prepared_offsets(product).map(Arg::Workspace);
    let partials = Arg::Workspace(prepared_bytes);
    let tokens = Arg::RowsOf(product.linear.x);
    let rest = args![x: narrow, prepared: records, partials, arrivals: Arg::Counters, tokens];
    let mut launch = Launch::new(source, "gemm", row_warps * token_warps * WARP, product.args(rest), grid);
    // `Results` takes the place of the stages, and `AlignedShared` needs the rest.
    launch.shared_bytes = (stages * stage_bytes).max(tile * (slots + 4) * size_of::<f32>()) + 1024;
    launch.workspace_bytes = prepared_bytes + (most_blocks * tile * slots * size_of::<f32>()) as u64;
    launch
}

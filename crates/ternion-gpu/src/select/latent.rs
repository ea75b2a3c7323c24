//! Launches for latent attention.

use ternion_plan::{ALIGNMENT, BLOCK_TOKENS, LatentAppend, LatentAttention, NewKv, RowClass, Sizes, Store, Value};

use super::attention::{WIDEST_SLICE, batch_args, prefill_tiles, source, store_args, with_incoming};
use super::{Selector, WARP, is_mostly_decode};
use crate::launch::{Arg, GRID_AXIS_LIMIT, Launch, args};
use crate::source::{File, Source, kernel_file};
use crate::target::MatrixUnits;

/// The most of a query whose slice fits in a warp's registers, beside the widest slice of the sums.
const WIDEST_QUERY_SLICE: usize = 288;
const MOST_STAGES: usize = 5;

/// How `latent_attention.cu` shares out a tile.
#[derive(Clone, Copy)]
struct Tiling {
    rows: usize,
    slices: usize,
    on_warpgroups: bool,
    stages: usize,
    shared_bytes: usize,
}

impl Tiling {
    fn threads(self) -> usize {
        self.rows / 16 * self.slices * WARP
    }
}

impl Selector {
    pub(super) fn latent_attention(&self, attention: &LatentAttention) -> Option<Vec<Launch>> {
        let few_heads = (attention.heads() <= 32).then(|| self.tiling(attention, 32, 4)).flatten();
        let usual = self.tiling(attention, 64, 2).or_else(|| self.tiling(attention, 64, 1))?;
        let decode = self.latent_decode(attention, few_heads.unwrap_or(usual));
        if self.class != RowClass::Many {
            return Some(decode.into());
        }
        let heads = attention.heads();
        let grid = move |sizes: &Sizes| [prefill_tiles(sizes, usual.rows, heads), 1];
        let prefill = launch(attention, usual, tiled_source(attention, usual, None), Arg::NULL, grid);
        let decoding = |sizes: &Sizes| if is_mostly_decode(sizes) { sizes.tokens } else { sizes.singles };
        let launches = [prefill.only_if(|sizes| !is_mostly_decode(sizes))];
        Some(launches.into_iter().chain(decode.map(|it| it.only_first(decoding))).collect())
    }

    /// `None` if the heads cannot be cut so, or do not fit.
    fn tiling(&self, attention: &LatentAttention, rows: usize, slices: usize) -> Option<Tiling> {
        let head_dim = attention.store.head_dim;
        let latent = head_dim - attention.rotations.width;
        let divides = [head_dim, latent].iter().all(|width| width.is_multiple_of(16 * slices));
        let fits = head_dim <= slices * WIDEST_QUERY_SLICE && latent <= slices * WIDEST_SLICE;
        let stage_bytes = BLOCK_TOKENS * head_dim.next_multiple_of(64) * size_of::<u16>();
        // What `AlignedShared` needs, and the scores that warps exchange.
        let other_bytes = 1024 + slices * rows * BLOCK_TOKENS * size_of::<f32>();
        let stages = (self.target.shared_bytes.saturating_sub(other_bytes) / stage_bytes).min(MOST_STAGES);
        // Their values must start and end with whole panels.
        let has_panels = [attention.rotations.width, latent / slices].iter().all(|width| width.is_multiple_of(64));
        let on_warpgroups =
            self.matrix_units == Some(MatrixUnits::Warpgroups) && [rows, slices] == [64, 2] && has_panels;
        let tiling = Tiling { rows, slices, on_warpgroups, stages, shared_bytes: stages * stage_bytes + other_bytes };
        (self.has_tensor_cores() && divides && fits && stages >= 2 + usize::from(on_warpgroups)).then_some(tiling)
    }

    /// Contexts are split to fill the device once, and a second launch merges the splits.
    fn latent_decode(&self, attention: &LatentAttention, tiling: Tiling) -> [Launch; 2] {
        let (heads, spare_blocks) = (attention.heads(), self.target.multiprocessors);
        let (groups, latent) = (heads.div_ceil(tiling.rows), attention.out.width / heads);
        // `Parts` for each tile of heads, and then a `Part` for each row of each split.
        let parts_start = ((self.capacity.tokens * groups * 8) as u64).next_multiple_of(ALIGNMENT);
        let workspace_bytes = parts_start + (spare_blocks * tiling.rows * (latent + 4) * size_of::<f32>()) as u64;
        let source = tiled_source(attention, tiling, Some(spare_blocks)).define("ALONE", self.class == RowClass::One);
        let parts = Arg::Workspace(parts_start);
        let blocks = move |sizes: &Sizes| [if sizes.tokens > 0 { sizes.tokens * groups + spare_blocks } else { 0 }, 1];
        let args = args![directory: Arg::Workspace(0), parts, out: attention.out, heads];
        let pieces = move |sizes: &Sizes| [sizes.tokens * heads * latent.div_ceil(32), 1];
        let merge = Launch::new(source.clone(), "latent_merge", tiling.threads(), args, pieces);
        let mut launches = [launch(attention, tiling, source, parts, blocks), merge];
        launches.iter_mut().for_each(|launch| launch.workspace_bytes = workspace_bytes);
        launches
    }
}

fn launch(
    attention: &LatentAttention,
    tiling: Tiling,
    source: Source,
    parts: Arg,
    grid: impl Fn(&Sizes) -> [usize; 2] + Send + Sync + 'static,
) -> Launch {
    let LatentAttention { absorbed, rotary, rotations, store, batch, scale, out } = *attention;
    let args = [
        batch_args(Some(batch), None),
        args![absorbed, rotary, rotations],
        store_args("store", Some(store)),
        args![out, directory: Arg::Workspace(0), parts, singles: Arg::Singles, sequences: Arg::Sequences],
        args![heads: attention.heads(), scale],
    ];
    let mut launch = Launch::new(source, "latent_attention", tiling.threads(), args.concat(), grid);
    launch.shared_bytes = tiling.shared_bytes;
    launch
}

/// That for decode has so many `spare_blocks` for splits.
fn tiled_source(attention: &LatentAttention, tiling: Tiling, spare_blocks: Option<usize>) -> Source {
    let mut files = vec![kernel_file!("prefill.cuh"), kernel_file!("tensor_core.cuh"), kernel_file!("softmax.cuh")];
    files.extend(tiling.on_warpgroups.then_some(kernel_file!("warpgroup.cuh")));
    files.extend([kernel_file!("split_share.cuh"), kernel_file!("latent_attention.cu")]);
    latent_source(attention.store, attention.rotations, &files)
        .define("VALUE_DIM", attention.out.width / attention.heads())
        .define("OUTPUT", attention.out.dtype)
        .define("TILE_TOKENS", tiling.rows)
        .define("TILE_KEYS", BLOCK_TOKENS)
        .define("SLICES", tiling.slices)
        .define("WARPGROUPS", u8::from(tiling.on_warpgroups))
        .define("STAGES", tiling.stages)
        .define("COPIERS", tiling.threads())
        .define("DECODE", u8::from(spare_blocks.is_some()))
        .define("CLUSTER", 1)
        .define("SPARE_BLOCKS", spare_blocks.unwrap_or(0))
}

fn latent_source(store: Store, rotations: Value, files: &[File]) -> Source {
    let files = [&[kernel_file!("incoming.cuh")], files].concat();
    let incoming = NewKv { k: rotations, v: rotations, norms: None, value_norm: None, rotations: Some(rotations) };
    with_incoming(source(store.head_dim, Some(store), None, &files), Some(incoming))
}

pub fn append(LatentAppend { latent, norm, rotary, rotations, store, batch }: LatentAppend) -> Launch {
    const WARPS: usize = 8;
    let args = [
        batch_args(Some(batch), None),
        args![latent, norm: norm.weight, rotary, rotations],
        store_args("store", Some(store)),
        args![tokens: Arg::RowsOf(latent), eps: norm.eps],
    ];
    let source = latent_source(store, rotations, &[kernel_file!("latent_append.cu")]);
    Launch::new(source, "latent_append", WARPS * WARP, args.concat(), move |sizes| {
        [sizes.rows(latent).div_ceil(WARPS).min(GRID_AXIS_LIMIT), 1]
    })
}

//! Launches for RoPE, the cache and attention.

use ternion_plan::{ALIGNMENT, Attention, BLOCK_TOKENS, Batch, Cache, DType, NewKv, RowClass, Sizes, Store, Value};

use super::{Selector, WARP, is_mostly_decode};
use crate::launch::{Arg, Argument, GRID_AXIS_LIMIT, Launch, args, fields_of};
use crate::source::{File, Source, kernel_file};
use crate::target::{MatrixUnits, Target};

/// A key of `attention_split.cu` is spread over at most a warp, 24 elements to a lane.
pub const WIDEST_HEAD: usize = 24 * WARP;
/// The most of a head whose queries and sums fit in a warp's registers on tensor cores. Two warps share a wider one.
pub const WIDEST_SLICE: usize = 256;

impl Selector {
    pub(super) fn attention(&self, attention: &Attention, incoming: Option<NewKv>) -> Option<Vec<Launch>> {
        let Some(head_dim) = attention.cache.common_head_dim().filter(|&head_dim| head_dim <= WIDEST_HEAD) else {
            return incoming.is_none().then(|| vec![plain(attention)]);
        };
        if attention.selection.is_some() {
            return incoming.is_none().then(|| self.sparse_attention(attention));
        }
        if let (Some(incoming), RowClass::Many) = (incoming, self.class) {
            return self.appending_first(attention, incoming);
        }
        let Some(tiled) = (self.class == RowClass::Many).then(|| self.tiled(attention, head_dim)).flatten() else {
            return Some(self.split_attention(attention, incoming));
        };
        // Beside a prompt, a sequence in decode would fill one row of a tile, and walk its whole context alone.
        let split_tokens = |sizes: &Sizes| if is_mostly_decode(sizes) { sizes.tokens } else { sizes.singles };
        let split = self.split_attention(attention, None).into_iter().map(|launch| launch.only_first(split_tokens));
        Some([tiled.only_if(|sizes| !is_mostly_decode(sizes))].into_iter().chain(split).collect())
    }

    /// `None` unless matrix instructions take heads of this width, with their queries and sums in registers.
    fn tiled(&self, attention: &Attention, head_dim: usize) -> Option<Launch> {
        match self.matrix_units? {
            MatrixUnits::Warpgroups if matches!(head_dim, 64 | 80 | 128) => {
                Some(on_warpgroups(attention, self.target.multiprocessors))
            }
            MatrixUnits::TensorCores | MatrixUnits::Warpgroups => on_tensor_cores(attention, head_dim, self.target),
            MatrixUnits::MatrixCores => self.attention_on_matrix_cores(attention, head_dim),
        }
    }

    /// A step that only decodes is one launch. Any other rotates its queries into the workspace first.
    fn appending_first(&self, attention: &Attention, incoming: NewKv) -> Option<Vec<Launch>> {
        let Attention { q, cache, batch, out, .. } = *attention;
        let attend = self.attention(attention, None)?;
        let start = attend.iter().map(|launch| launch.workspace_bytes).max()?.next_multiple_of(ALIGNMENT);
        let mut rotate = rope_append(q, incoming, cache, batch, out).redirected("out", Arg::Workspace(start));
        rotate.workspace_bytes = start + self.capacity.bytes(q);
        let apart = [rotate].into_iter().chain(attend.into_iter().map(|it| it.redirected("q", Arg::Workspace(start))));
        let only_decodes = |sizes: &Sizes| sizes.tokens == sizes.sequences;
        let together = self.split_attention(attention, Some(incoming)).into_iter().map(|it| it.only_if(only_decodes));
        Some(apart.map(|launch| launch.only_if(move |sizes| !only_decodes(sizes))).chain(together).collect())
    }
}

/// The tiles of `locate_prefill` in `prefill.cuh`, some of which are empty.
pub fn prefill_tiles(sizes: &Sizes, tile_tokens: usize, heads: usize) -> usize {
    let left_out = sizes.singles / tile_tokens + sizes.singles;
    (sizes.tokens / tile_tokens + sizes.sequences - left_out) * heads
}

fn on_warpgroups(attention: &Attention, multiprocessors: usize) -> Launch {
    const TILE: usize = 128;
    const COPIERS: usize = 128;
    const STAGES: usize = 6;
    let files = [
        kernel_file!("prefill.cuh"),
        kernel_file!("tensor_core.cuh"),
        kernel_file!("softmax.cuh"),
        kernel_file!("warpgroup.cuh"),
        kernel_file!("ring.cuh"),
        kernel_file!("bulk_copy.cuh"),
        kernel_file!("attention_warpgroup.cu"),
    ];
    let source = attention_source(attention, &files).define("TILE_TOKENS", TILE).define("TILE_KEYS", TILE);
    let source = source.define("SLICES", 1).define("COPIERS", COPIERS).define("STAGES", STAGES);
    let own = args![drawn: Arg::Counters, count: Arg::Counted, singles: Arg::Singles, sequences: Arg::Sequences];
    let heads = attention.heads();
    let tiles = move |sizes: &Sizes| prefill_tiles(sizes, TILE, heads);
    let grid = move |sizes: &Sizes| [tiles(sizes).min(multiprocessors), 1];
    let args = attention_args(attention, args![], own);
    let mut launch = Launch::new(source, "attention_warpgroup", TILE / 16 * WARP + COPIERS, args, grid).counting(tiles);
    // `AlignedShared` needs 1,024 bytes, and the barriers follow the stages.
    launch.shared_bytes =
        STAGES * TILE * attention.cache.keys.head_dim.next_multiple_of(64) * size_of::<u16>() + 1024 + 512;
    launch
}

fn on_tensor_cores(attention: &Attention, head_dim: usize, target: Target) -> Option<Launch> {
    const TILE_TOKENS: usize = 64;
    let slices = head_dim.div_ceil(WIDEST_SLICE);
    if slices > 2 || !head_dim.is_multiple_of(16 * slices) {
        return None;
    }
    let files = [
        kernel_file!("prefill.cuh"),
        kernel_file!("tensor_core.cuh"),
        kernel_file!("softmax.cuh"),
        kernel_file!("attention_tiled.cu"),
    ];
    // Wide heads leave fewer registers for the scores.
    let tile_keys = if head_dim > 128 { 32 } else { 64 };
    // Stages of keys and values, what `AlignedShared` needs, and the scores that warps exchange.
    let exchanged = if slices > 1 { slices * TILE_TOKENS * tile_keys * size_of::<f32>() } else { 0 };
    let stage = 2 * tile_keys * head_dim.next_multiple_of(64) * size_of::<u16>();
    let stages = if 2 * stage + 1024 + exchanged <= target.shared_bytes { 2 } else { 1 };
    let source = attention_source(attention, &files).define("TILE_TOKENS", TILE_TOKENS).define("TILE_KEYS", tile_keys);
    let threads = slices * TILE_TOKENS / 16 * WARP;
    let source = source.define("SLICES", slices).define("STAGES", stages).define("COPIERS", threads);
    let mut launch = in_tiles(attention, source, "attention_tiled", threads, TILE_TOKENS);
    launch.shared_bytes = stages * stage + 1024 + exchanged;
    Some(launch)
}

/// A kernel with a block for each tile of `locate_prefill`.
pub fn in_tiles(attention: &Attention, source: Source, entry: &'static str, threads: usize, tokens: usize) -> Launch {
    let heads = attention.heads();
    let args = attention_args(attention, args![], args![singles: Arg::Singles, sequences: Arg::Sequences]);
    Launch::new(source, entry, threads, args, move |sizes| [prefill_tiles(sizes, tokens, heads), 1])
}

pub fn plain(attention: &Attention) -> Launch {
    let source = attention_source(attention, &[kernel_file!("attention_plain.cu")]);
    let args = attention_args(attention, args![], args![tokens: Arg::RowsOf(attention.q)]);
    let heads = attention.heads();
    Launch::new(source, "attention_plain", WARP, args, move |sizes| [(sizes.tokens * heads).min(GRID_AXIS_LIMIT), 1])
}

pub fn rope(x: Value, rotations: Value, head_dim: usize, out: Value) -> Launch {
    let incoming = NewKv { k: x, v: x, norms: None, value_norm: None, rotations: Some(rotations) };
    move_heads(head_dim, None, x, incoming, Some(out), [None, None])
}

pub fn append(x: Value, store: Store, batch: Batch) -> Launch {
    let incoming = NewKv { k: x, v: x, norms: None, value_norm: None, rotations: None };
    move_heads(store.head_dim, Some(batch), x, incoming, None, [None, Some(store)])
}

pub fn rope_append(q: Value, incoming: NewKv, cache: Cache, batch: Batch, out: Value) -> Launch {
    move_heads(cache.keys.head_dim, Some(batch), q, incoming, Some(out), [cache.keys, cache.values].map(Some))
}

/// Moves those of the queries, the keys and the values that have a destination.
fn move_heads(
    head_dim: usize,
    batch: Option<Batch>,
    q: Value,
    incoming: NewKv,
    out: Option<Value>,
    [keys, values]: [Option<Store>; 2],
) -> Launch {
    const WARPS: usize = 8;
    let moved = [(q, out.is_some()), (incoming.k, keys.is_some()), (incoming.v, values.is_some())];
    let [q_heads, k_heads, v_heads] = moved.map(|(x, is_moved)| if is_moved { x.width / head_dim } else { 0 });
    let args = [
        batch_args(batch, None),
        incoming_args(Some(incoming)),
        args![q, out],
        store_args("keys", keys),
        store_args("values", values),
        args![tokens: Arg::RowsOf(q), q_heads, k_heads, v_heads],
    ];
    let source = source(head_dim, values, None, &[kernel_file!("incoming.cuh"), kernel_file!("rope.cu")]);
    // With less in flight for each warp, memory would be far from busy.
    let heads_each = (512 / head_dim).clamp(1, 4);
    let jobs: usize = [q_heads, k_heads, v_heads].iter().map(|heads| heads.div_ceil(heads_each)).sum();
    let source = with_incoming(source, Some(incoming)).define("HEADS_EACH", heads_each);
    Launch::new(source, "rope_append", WARPS * WARP, args.concat(), move |sizes| {
        [(sizes.rows(q) * jobs).div_ceil(WARPS).min(GRID_AXIS_LIMIT), 1]
    })
}

pub fn attention_source(attention: &Attention, files: &[File]) -> Source {
    source(attention.cache.keys.head_dim, Some(attention.cache.keys), Some(attention), files)
        .define("VALUE_DIM", attention.cache.values.head_dim)
        .define("OUTPUT", attention.out.dtype)
}

/// Puts `paged.cuh` and `store.cuh` before `files`.
pub fn source(head_dim: usize, store: Option<Store>, attention: Option<&Attention>, files: &[File]) -> Source {
    const { assert!(Store::GROUP == WARP, "a warp finds the scale of a group") };
    let bias = attention.and_then(Attention::bias_layout).unwrap_or_default();
    let selection = attention.and_then(|it| it.selection);
    Source::new(&[&[kernel_file!("paged.cuh"), kernel_file!("store.cuh")], files].concat())
        .define("BLOCK_TOKENS", BLOCK_TOKENS)
        .define("HEAD_DIM", head_dim)
        .define("ELEMENT", store.map_or(DType::F16, |store| store.elements.dtype))
        .define("QUANTIZED", u8::from(store.is_some_and(|store| store.scales.is_some())))
        .define("LEAST_SCALE", format!("{:e}f", Store::LEAST_SCALE))
        .define("WINDOW", attention.and_then(|it| it.window).unwrap_or(0))
        .define("TWO_WAY", attention.is_some_and(|it| it.horizons.is_some()))
        .define("SOFT_CAP", format!("{:e}f", attention.and_then(|it| it.soft_cap).unwrap_or(0.0)))
        .define("SINKS", attention.is_some_and(|it| it.sinks.is_some()))
        .define("BIAS_ENTRIES", bias.entries)
        .define("BIAS_OWN", bias.own)
        .define("BIAS_STRIDE", bias.token_stride)
        .define("SELECTED", selection.map_or(0, |it| it.groups.width))
        .define("SELECTED_SIZE", selection.map_or(1, |it| it.size))
}

/// Adds the definitions of `incoming.cuh`.
pub fn with_incoming(source: Source, incoming: Option<NewKv>) -> Source {
    source
        .define("NORMED", incoming.is_some_and(|it| it.norms.is_some()))
        .define("VALUES_NORMED", incoming.is_some_and(|it| it.value_norm.is_some()))
        .define("ROTATED", incoming.and_then(|it| it.rotations).map_or(0, |rotations| rotations.width))
}

/// What every attention kernel takes, with its `own` after the operands.
pub fn attention_args(attention: &Attention, incoming: Vec<Argument>, own: Vec<Argument>) -> Vec<Argument> {
    let Attention { q, cache, batch, scale, sinks, out, .. } = *attention;
    let parts = [
        batch_args(Some(batch), Some(attention)),
        incoming,
        args![q],
        store_args("keys", Some(cache.keys)),
        store_args("values", Some(cache.values)),
        args![sinks, out],
        own,
        args![heads: attention.heads(), kv_heads: cache.heads, scale],
    ];
    parts.concat()
}

pub fn incoming_args(incoming: Option<NewKv>) -> Vec<Argument> {
    let (k, v) = incoming.map(|it| (it.k, it.v)).unzip();
    let rotations = incoming.and_then(|it| it.rotations);
    let norms = incoming.and_then(|it| it.norms);
    let [q_norm, k_norm] = [0, 1].map(|which| norms.map(|norms| norms[which].weight));
    let [q_eps, k_eps] = norms.map_or([0.0; 2], |norms| norms.map(|norm| norm.eps));
    let (v_norm, v_eps) = incoming.and_then(|it| it.value_norm).map(|norm| (norm.weight, norm.eps)).unzip();
    fields_of(
        "incoming",
        args![k, v, rotations, q_norm, k_norm, v_norm, q_eps, k_eps, v_eps: v_eps.unwrap_or(0.0), padding: 0],
    )
}

pub fn batch_args(batch: Option<Batch>, attention: Option<&Attention>) -> Vec<Argument> {
    let [horizons, relative_bias] = attention.map_or([None; 2], |it| [it.horizons, it.relative_bias]);
    let [positions, table_starts, spans, tables] =
        batch.map_or([None; 4], |batch| [batch.positions, batch.table_starts, batch.spans, batch.tables].map(Some));
    let selected = attention.and_then(|it| it.selection).map(|it| it.groups);
    fields_of("batch", args![positions, table_starts, spans, tables, horizons, relative_bias, selected])
}

pub fn store_args(name: &'static str, store: Option<Store>) -> Vec<Argument> {
    fields_of(name, args![elements: store.map(|it| it.elements), scales: store.and_then(|it| it.scales)])
}

//! Launches for RoPE, the cache and attention.

use ternion_plan::{Attention, BLOCK_TOKENS, Batch, Cache, Incoming, RowClass, Sizes, Value};

use super::{Selector, WARP, is_mostly_decode};
use crate::launch::{Arg, GRID_AXIS_LIMIT, Launch, args};
use crate::source::{File, Source, kernel_file};
use crate::target::MatrixUnits;

/// A context is split only while that gives at most this many blocks, each group of which needs a counter.
pub const COUNTERS: usize = 1024;
/// A key of `attention_split.cu` is spread over at most a warp, eight elements to a lane.
const WIDEST_HEAD: usize = 8 * WARP;

impl Selector {
    pub(super) fn attention(&self, attention: &Attention, incoming: Option<Incoming>) -> Option<Vec<Launch>> {
        let head_dim = attention.cache.head_dim;
        if head_dim > WIDEST_HEAD || (incoming.is_some() && self.class != RowClass::One) {
            return None;
        }
        let units = self.matrix_units.filter(|&units| self.class == RowClass::Many && has_tiles(units, head_dim));
        let Some(units) = units else { return Some(vec![self.split(attention, incoming, |_| true)]) };
        Some(vec![
            tiled(attention, units, |sizes| !is_mostly_decode(sizes)),
            self.split(attention, None, is_mostly_decode),
        ])
    }

    fn split(&self, attention: &Attention, incoming: Option<Incoming>, applies: fn(&Sizes) -> bool) -> Launch {
        let Attention { q, cache, batch, scale, window, out } = *attention;
        let heads = attention.heads();
        const WARPS: usize = 8;
        // One token is bound by latency, so its heads are spread wider. More tokens are bound by reading the cache.
        let most = if self.class == RowClass::One { 2 } else { 4 };
        let group = (1..=most).rev().find(|&group| (heads / cache.heads).is_multiple_of(group)).unwrap_or(1);
        let source = incoming_source(cache.head_dim, window, incoming, kernel_file!("attention_split.cu"))
            .define("GROUP", group)
            .define("WARPS", WARPS)
            .define("KEYS", 4)
            .define("INCOMING", incoming.is_some());
        let rest = args![cache.keys, cache.values, out, Arg::Workspace(0), Arg::Counters, heads, cache.heads, scale];
        let per_multiprocessor = if self.class == RowClass::One { 1 } else { 4 };
        let most_blocks = COUNTERS.min(per_multiprocessor * self.target.multiprocessors);
        let args = [batch_args(Some(batch)), incoming_args(incoming), args![q], rest].concat();
        let mut launch = Launch::new(source, "attention_split", WARPS * WARP, args, move |sizes| {
            let groups = if applies(sizes) { sizes.tokens * heads / group } else { 0 };
            [groups, (most_blocks / groups.max(1)).max(1)]
        });
        // A `Partial` for each head of each block.
        launch.workspace_bytes = (most_blocks * group * (cache.head_dim + 2) * size_of::<f32>()) as u64;
        launch
    }
}

/// `units` takes heads this wide.
fn tiled(attention: &Attention, units: MatrixUnits, applies: impl Fn(&Sizes) -> bool + Send + 'static) -> Launch {
    const TILE_TOKENS: usize = 64;
    let Attention { q, cache, batch, scale, window, out } = *attention;
    let (entry, files, tile_keys, shared_bytes) = match units {
        MatrixUnits::TensorCores => {
            // Wide heads leave fewer registers for the scores.
            let keys = if cache.head_dim > 128 { 32 } else { 64 };
            // Two stages, each of keys and values.
            let bytes = 4 * keys * (cache.head_dim + 8) * size_of::<u16>();
            ("attention_tiled", [kernel_file!("tensor_core.cuh"), kernel_file!("attention_tiled.cu")], keys, bytes)
        }
        MatrixUnits::Wmma => ("attention_wmma", [kernel_file!("wmma.cuh"), kernel_file!("attention_wmma.cu")], 32, 0),
    };
    let source = source(cache.head_dim, window, &[kernel_file!("prefill.cuh"), files[0], files[1]]);
    let (heads, source) = (attention.heads(), source.define("TILE_TOKENS", TILE_TOKENS).define("TILE_KEYS", tile_keys));
    let rest = args![q, cache.keys, cache.values, out, Arg::Sequences, heads, cache.heads, scale];
    let args = [batch_args(Some(batch)), rest].concat();
    let mut launch = Launch::new(source, entry, TILE_TOKENS / 16 * WARP, args, move |sizes| {
        [if applies(sizes) { (sizes.tokens / TILE_TOKENS + sizes.sequences) * heads } else { 0 }, 1]
    });
    launch.shared_bytes = shared_bytes;
    launch
}

/// Whether the tiled kernel takes heads of this width. Its queries and sums stay in registers.
fn has_tiles(units: MatrixUnits, head_dim: usize) -> bool {
    let widest = match units {
        MatrixUnits::TensorCores => WIDEST_HEAD,
        MatrixUnits::Wmma => 128,
    };
    head_dim <= widest && head_dim.is_multiple_of(16)
}

pub fn plain(attention: &Attention) -> Launch {
    let Attention { q, cache, batch, scale, window, out } = *attention;
    let (heads, source) = (attention.heads(), source(cache.head_dim, window, &[kernel_file!("attention_plain.cu")]));
    let rest = args![q, cache.keys, cache.values, out, Arg::RowsOf(q), heads, cache.heads, scale];
    Launch::new(source, "attention_plain", WARP, [batch_args(Some(batch)), rest].concat(), move |sizes| {
        [(sizes.tokens * heads).min(GRID_AXIS_LIMIT), 1]
    })
}

pub fn rope(x: Value, rotations: Value, head_dim: usize, out: Value) -> Launch {
    let incoming = Incoming { k: x, v: x, norms: None, rotations: Some(rotations) };
    move_heads(head_dim, None, x, incoming, [Some(out), None, None])
}

pub fn append(x: Value, store: Value, head_dim: usize, batch: Batch) -> Launch {
    move_heads(
        head_dim,
        Some(batch),
        x,
        Incoming { k: x, v: x, norms: None, rotations: None },
        [None, None, Some(store)],
    )
}

pub fn rope_append(q: Value, incoming: Incoming, cache: Cache, batch: Batch, out: Value) -> Launch {
    move_heads(cache.head_dim, Some(batch), q, incoming, [out, cache.keys, cache.values].map(Some))
}

/// Moves those of the queries, the keys and the values that have a destination.
fn move_heads(head_dim: usize, batch: Option<Batch>, q: Value, incoming: Incoming, to: [Option<Value>; 3]) -> Launch {
    const WARPS: usize = 8;
    let heads =
        [(q, to[0]), (incoming.k, to[1]), (incoming.v, to[2])].map(|(x, to)| to.map_or(0, |_| x.width / head_dim));
    let rest = args![q, to[0], to[1], to[2], Arg::RowsOf(q), heads[0], heads[1], heads[2]];
    let args = [batch_args(batch), incoming_args(Some(incoming)), rest].concat();
    let source = incoming_source(head_dim, None, Some(incoming), kernel_file!("rope.cu"));
    let slices = heads.iter().sum::<usize>().div_ceil(WARPS);
    Launch::new(source, "rope_append", WARPS * WARP, args, move |sizes| [sizes.rows(q).min(GRID_AXIS_LIMIT), slices])
}

fn source(head_dim: usize, window: Option<usize>, files: &[File]) -> Source {
    let source = Source::new(&[&[kernel_file!("paged.cuh")], files].concat());
    source.define("BLOCK_TOKENS", BLOCK_TOKENS).define("HEAD_DIM", head_dim).define("WINDOW", window.unwrap_or(0))
}

fn incoming_source(head_dim: usize, window: Option<usize>, incoming: Option<Incoming>, file: File) -> Source {
    source(head_dim, window, &[kernel_file!("incoming.cuh"), file])
        .define("NORMED", incoming.is_some_and(|it| it.norms.is_some()))
        .define("ROTATED", incoming.and_then(|it| it.rotations).map_or(0, |rotations| rotations.width))
}

/// The fields of `Incoming` in `incoming.cuh`.
fn incoming_args(incoming: Option<Incoming>) -> Vec<Arg> {
    let (k, v) = incoming.map(|it| (it.k, it.v)).unzip();
    let norms = incoming.and_then(|it| it.norms);
    let [q_norm, k_norm] = [0, 1].map(|which| norms.map(|norms| norms[which].weight));
    let [q_eps, k_eps] = norms.map_or([0.0; 2], |norms| norms.map(|norm| norm.eps));
    args![k, v, incoming.and_then(|it| it.rotations), q_norm, k_norm, q_eps, k_eps]
}

/// The fields of `Batch` in `paged.cuh`.
fn batch_args(batch: Option<Batch>) -> Vec<Arg> {
    batch.map_or(vec![Arg::NULL; 4], |batch| args![batch.positions, batch.table_starts, batch.spans, batch.tables])
}

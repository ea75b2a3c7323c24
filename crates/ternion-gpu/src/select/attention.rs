//! Launches for RoPE, the cache and attention.

use ternion_plan::{Attention, BLOCK_TOKENS, Batch, Cache, Incoming, RowClass, Sizes, Value};

use super::{Selector, WARP, is_mostly_decode};
use crate::launch::{Arg, GRID_AXIS_LIMIT, Launch, args};
use crate::source::{File, Source, kernel_file};
use crate::target::MatrixUnits;

/// A key of `attention_split.cu` is spread over at most a warp, eight elements to a lane.
const WIDEST_HEAD: usize = 8 * WARP;

impl Selector {
    pub(super) fn attention(&self, attention: &Attention, incoming: Option<Incoming>) -> Option<Vec<Launch>> {
        let head_dim = attention.cache.head_dim;
        if head_dim > WIDEST_HEAD || (incoming.is_some() && self.class != RowClass::One) {
            return None;
        }
        let units = self.matrix_units.filter(|&units| self.class == RowClass::Many && has_tiles(units, head_dim));
        let Some(units) = units else { return Some(self.split_attention(attention, incoming)) };
        // Beside a prompt, a sequence in decode would fill one row of a tile, and walk its whole context alone.
        let split_tokens = |sizes: &Sizes| if is_mostly_decode(sizes) { sizes.tokens } else { sizes.singles };
        let split = self.split_attention(attention, None).into_iter().map(|launch| launch.only_first(split_tokens));
        Some([tiled(attention, units).only_if(|sizes| !is_mostly_decode(sizes))].into_iter().chain(split).collect())
    }
}

/// `units` takes heads this wide.
fn tiled(attention: &Attention, units: MatrixUnits) -> Launch {
    let Attention { q, cache, batch, scale, window, out } = *attention;
    let nvidia = [kernel_file!("tensor_core.cuh"), kernel_file!("softmax.cuh")];
    let (entry, files, [tile_tokens, tile_keys]) = match units {
        MatrixUnits::Warpgroups if matches!(cache.head_dim, 64 | 128) => {
            let files = [nvidia, [kernel_file!("warpgroup.cuh"), kernel_file!("attention_warpgroup.cu")]];
            ("attention_warpgroup", files.concat(), [128, 128])
        }
        MatrixUnits::TensorCores | MatrixUnits::Warpgroups => {
            // Wide heads leave fewer registers for the scores.
            let keys = if cache.head_dim > 128 { 32 } else { 64 };
            ("attention_tiled", [&nvidia[..], &[kernel_file!("attention_tiled.cu")]].concat(), [64, keys])
        }
        MatrixUnits::Wmma => {
            ("attention_wmma", vec![kernel_file!("wmma.cuh"), kernel_file!("attention_wmma.cu")], [64, 32])
        }
    };
    let source = source(cache.head_dim, window, &[vec![kernel_file!("prefill.cuh")], files].concat());
    let (heads, source) = (attention.heads(), source.define("TILE_TOKENS", tile_tokens).define("TILE_KEYS", tile_keys));
    let rest = args![q, cache.keys, cache.values, out, Arg::Singles, Arg::Sequences, heads, cache.heads, scale];
    let args = [batch_args(Some(batch)), rest].concat();
    let mut launch = Launch::new(source, entry, tile_tokens / 16 * WARP, args, move |sizes| {
        let left_out = sizes.singles / tile_tokens + sizes.singles;
        [(sizes.tokens / tile_tokens + sizes.sequences - left_out) * heads, 1]
    });
    if units != MatrixUnits::Wmma {
        // Two stages, each of keys and values, and what `AlignedShared` needs.
        launch.shared_bytes = 4 * tile_keys * cache.head_dim.next_multiple_of(64) * size_of::<u16>() + 1024;
    }
    launch
}

/// Whether the tiled kernel takes heads of this width. Its queries and sums stay in registers.
fn has_tiles(units: MatrixUnits, head_dim: usize) -> bool {
    let widest = match units {
        MatrixUnits::TensorCores | MatrixUnits::Warpgroups => WIDEST_HEAD,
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
    let source = incoming_source(head_dim, None, Some(incoming), &[kernel_file!("rope.cu")]);
    let slices = heads.iter().sum::<usize>().div_ceil(WARPS);
    Launch::new(source, "rope_append", WARPS * WARP, args, move |sizes| [sizes.rows(q).min(GRID_AXIS_LIMIT), slices])
}

fn source(head_dim: usize, window: Option<usize>, files: &[File]) -> Source {
    let source = Source::new(&[&[kernel_file!("paged.cuh")], files].concat());
    source.define("BLOCK_TOKENS", BLOCK_TOKENS).define("HEAD_DIM", head_dim).define("WINDOW", window.unwrap_or(0))
}

pub fn incoming_source(head_dim: usize, window: Option<usize>, incoming: Option<Incoming>, files: &[File]) -> Source {
    source(head_dim, window, &[&[kernel_file!("incoming.cuh")], files].concat())
        .define("NORMED", incoming.is_some_and(|it| it.norms.is_some()))
        .define("ROTATED", incoming.and_then(|it| it.rotations).map_or(0, |rotations| rotations.width))
}

/// The fields of `Incoming` in `incoming.cuh`.
pub fn incoming_args(incoming: Option<Incoming>) -> Vec<Arg> {
    let (k, v) = incoming.map(|it| (it.k, it.v)).unzip();
    let norms = incoming.and_then(|it| it.norms);
    let [q_norm, k_norm] = [0, 1].map(|which| norms.map(|norms| norms[which].weight));
    let [q_eps, k_eps] = norms.map_or([0.0; 2], |norms| norms.map(|norm| norm.eps));
    args![k, v, incoming.and_then(|it| it.rotations), q_norm, k_norm, q_eps, k_eps]
}

/// The fields of `Batch` in `paged.cuh`.
pub fn batch_args(batch: Option<Batch>) -> Vec<Arg> {
    batch.map_or(vec![Arg::NULL; 4], |batch| args![batch.positions, batch.table_starts, batch.spans, batch.tables])
}

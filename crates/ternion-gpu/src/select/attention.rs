//! Launches for RoPE, the cache and attention.

use ternion_plan::{Attention, BLOCK_TOKENS, Batch, Cache, Incoming, RowClass, Sizes, Value};

use super::{Selector, WARP};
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
        // A tile belongs to one sequence, so a batch that is mostly decode would leave the tiles nearly empty.
        let mostly_decode = |sizes: &Sizes| sizes.tokens < 2 * sizes.sequences;
        Some(vec![
            tiled(attention, units, move |sizes| !mostly_decode(sizes)),
            self.split(attention, None, mostly_decode),
        ])
    }

    fn split(&self, attention: &Attention, incoming: Option<Incoming>, applies: fn(&Sizes) -> bool) -> Launch {
        let Attention { q, cache, batch, scale, out, .. } = *attention;
        let heads = attention.heads();
        const WARPS: usize = 8;
        // One token is bound by latency, so its heads are spread wider. More tokens are bound by reading the cache.
        let most = if self.class == RowClass::One { 2 } else { 4 };
        let group = (1..=most).rev().find(|&group| (heads / cache.heads).is_multiple_of(group)).unwrap_or(1);
        let source = source(cache.head_dim, &[kernel_file!("attention_split.cu")])
            .define("GROUP", group)
            .define("WARPS", WARPS)
            .define("KEYS", 4)
            .define("INCOMING", incoming.is_some());
        let new = args![incoming.map(|new| new.k), incoming.map(|new| new.v), incoming.and_then(|new| new.rotations)];
        let rest = args![cache.keys, cache.values, out, Arg::Workspace(0), Arg::Counters, heads, cache.heads, scale];
        let per_multiprocessor = if self.class == RowClass::One { 1 } else { 4 };
        let most_blocks = COUNTERS.min(per_multiprocessor * self.target.multiprocessors);
        let args = [batch_args(Some(batch)), args![q], new, rest].concat();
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
    let Attention { q, cache, batch, scale, out, .. } = *attention;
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
    let source = source(cache.head_dim, &[kernel_file!("prefill.cuh"), files[0], files[1]]);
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
    let Attention { q, cache, batch, scale, out, .. } = *attention;
    let (heads, source) = (attention.heads(), source(cache.head_dim, &[kernel_file!("attention_plain.cu")]));
    let rest = args![q, cache.keys, cache.values, out, Arg::RowsOf(q), heads, cache.heads, scale];
    Launch::new(source, "attention_plain", WARP, [batch_args(Some(batch)), rest].concat(), move |sizes| {
        [(sizes.tokens * heads).min(GRID_AXIS_LIMIT), 1]
    })
}

pub fn rotations(positions: Value, frequencies: Value, out: Value) -> Launch {
    let args = args![positions, frequencies, out, Arg::RowsOf(out)];
    Launch::per_element(source(out.width, &[kernel_file!("rope.cu")]), "rotations", out, args)
}

pub fn rope(x: Value, rotations: Value, out: Value) -> Launch {
    move_heads(rotations.width, None, Some(rotations), [Some((x, out)), None, None])
}

pub fn append(x: Value, store: Value, head_dim: usize, batch: Batch) -> Launch {
    move_heads(head_dim, Some(batch), None, [None, None, Some((x, store))])
}

pub fn rope_append(q: Value, incoming: Incoming, cache: Cache, batch: Batch, out: Value) -> Launch {
    let moves = [(q, out), (incoming.k, cache.keys), (incoming.v, cache.values)];
    move_heads(cache.head_dim, Some(batch), incoming.rotations, moves.map(Some))
}

/// `moves` has the source and destination of the queries, the keys and the values.
fn move_heads(
    head_dim: usize,
    batch: Option<Batch>,
    rotations: Option<Value>,
    moves: [Option<(Value, Value)>; 3],
) -> Launch {
    const THREADS: usize = 256;
    let ([q, k, v], [out, keys, values]) = (moves.map(|pair| Some(pair?.0)), moves.map(|pair| Some(pair?.1)));
    let heads = [q, k, v].map(|from| from.map_or(0, |from| from.width / head_dim));
    let any = q.or(v).expect("there are queries or values");
    let rest = args![q, k, v, rotations, out, keys, values, Arg::RowsOf(any), heads[0], heads[1], heads[2]];
    let slices = (heads.iter().sum::<usize>() * head_dim).div_ceil(2 * THREADS).min(16);
    let source = source(head_dim, &[kernel_file!("rope.cu")]);
    Launch::new(source, "rope_append", THREADS, [batch_args(batch), rest].concat(), move |sizes| {
        [sizes.rows(any).min(GRID_AXIS_LIMIT), slices]
    })
}

fn source(head_dim: usize, files: &[File]) -> Source {
    let source = Source::new(&[&[kernel_file!("paged.cuh")], files].concat());
    source.define("BLOCK_TOKENS", BLOCK_TOKENS).define("HEAD_DIM", head_dim)
}

/// The fields of `Batch` in `paged.cuh`.
fn batch_args(batch: Option<Batch>) -> Vec<Arg> {
    batch.map_or(vec![Arg::NULL; 4], |batch| args![batch.positions, batch.table_starts, batch.spans, batch.tables])
}

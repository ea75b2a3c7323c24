//! Attention, and what fills its cache.

use ternion_plan::{Attention, BLOCK_TOKENS, Batch, Cache, Incoming, Norm, RowClass, Value};

use super::Selector;
use crate::launch::{Binding, Launch, Room, Step};
use crate::shader::View;
use crate::watchdog::Work;

const ATTENTION_THREADS: usize = 128;
/// The fused kernels read a head in vectors of eight elements, and no wider one than this.
const WIDEST_HEAD: usize = 256;
/// A wider head would not fit in the workgroup memory of `matrix_attention.wgsl`.
const WIDEST_MATRIX_HEAD: usize = 128;
/// The most stretches that a step's contexts are split into, all together.
const STRETCHES: usize = 64;
/// A shorter stretch would not pay for joining it.
const STRETCH_POSITIONS: usize = 32;

impl Launch {
    /// For `cache.wgsl`.
    fn paged(self, batch: Batch, key_heads: usize, attends: bool) -> Self {
        self.set("BLOCK_TOKENS", BLOCK_TOKENS)
            .set("attends", attends)
            .value("positions", batch.positions)
            .value("table_starts", batch.table_starts)
            .whole("tables", batch.tables)
            .word("key_heads", key_heads)
    }

    /// For `rope.wgsl`.
    fn rotating(self, k: Option<Value>, norms: Option<[Norm; 2]>, rotations: Option<Value>) -> Self {
        let [q_norm, k_norm] = [0, 1].map(|index| norms.map(|norms| norms[index]));
        self.value("k", k)
            .value("q_norm", q_norm.map(|norm| norm.weight))
            .value("k_norm", k_norm.map(|norm| norm.weight))
            .value("rotations", rotations)
            .float("q_eps", q_norm.map_or(0.0, |norm| norm.eps))
            .float("k_eps", k_norm.map_or(0.0, |norm| norm.eps))
            .word("rotated", rotations.map_or(0, |rotations| rotations.width))
    }

    /// Each workgroup takes so many `queries` through one of `splits` stretches of a context, which may be the longest.
    fn walking(
        self,
        attention: &Attention,
        queries: usize,
        splits: impl Fn(Step) -> usize + Send + Sync + 'static,
    ) -> Self {
        let Attention { cache, window, .. } = *attention;
        // The windows of neighbouring tokens overlap in all but a position each.
        let widest = window.map_or(usize::MAX, |window| window.saturating_add(queries));
        self.work(move |step, groups| {
            let positions = step.sizes.longest.min(widest).div_ceil(splits(step));
            // Of the keys and of the values.
            let elements = groups as f64 * positions as f64 * (2 * cache.head_dim) as f64;
            Work { multiply_adds: elements * queries as f64, bytes: elements * cache.keys.dtype.size() as f64 }
        })
    }

    fn with_cache_in_vectors(self, cache: Cache) -> Self {
        let view = View::Array("vec4u");
        self.bind("keys", view, Binding::Whole(cache.keys)).bind("values", view, Binding::Whole(cache.values))
    }
}

impl Selector {
    fn per_head(self, x: Value, head_dim: usize) -> Launch {
        self.launch("rope_append", x).word("head_dim", head_dim).per_part(x.width / head_dim, 4 * head_dim)
    }

    pub(super) fn rope(self, x: Value, rotations: Value, head_dim: usize, out: Value) -> Launch {
        let launch = self.per_head(x, head_dim).named("rope").rotating(None, None, Some(rotations));
        launch.value("q", x).value("v", None).value("out", out)
    }

    pub(super) fn append(self, x: Value, store: Value, head_dim: usize, batch: Batch) -> Launch {
        let launch = self.per_head(x, head_dim).named("append").rotating(None, None, None);
        launch.paged(batch, x.width / head_dim, false).value("q", None).value("v", x).whole("values", store)
    }

    pub(super) fn rope_append(self, q: Value, incoming: Incoming, cache: Cache, batch: Batch, out: Value) -> Launch {
        self.per_head(q, cache.head_dim)
            .rotating(Some(incoming.k), incoming.norms, incoming.rotations)
            .paged(batch, cache.heads, false)
            .value("q", q)
            .value("v", incoming.v)
            .value("out", out)
            .whole("keys", cache.keys)
            .whole("values", cache.values)
    }

    fn attending(self, file: &'static str, attention: &Attention) -> Launch {
        self.launch(file, attention.q)
            .set("THREADS", ATTENTION_THREADS)
            .paged(attention.batch, attention.cache.heads, true)
            .word("heads", attention.heads())
            .word("head_dim", attention.cache.head_dim)
            .word("window", attention.window.unwrap_or(usize::MAX))
            .float("scale", attention.scale)
    }

    pub(super) fn plain_attention(self, attention: &Attention) -> Launch {
        let heads = attention.heads();
        self.attending("plain_attention", attention)
            .value("q", attention.q)
            .value("out", attention.out)
            .whole("keys", attention.cache.keys)
            .whole("values", attention.cache.values)
            .groups(move |step| step.rows * heads)
            .walking(attention, 1, |_| 1)
    }

    pub(super) fn attention(self, attention: &Attention, incoming: Option<Incoming>) -> Option<Vec<Launch>> {
        let Attention { q, cache, batch, out, .. } = *attention;
        if cache.head_dim.is_multiple_of(8) && cache.head_dim <= WIDEST_HEAD {
            let tiled = (self.class == RowClass::Many).then(|| self.tiled_attention(attention));
            return Some(self.split_attention(attention, incoming).into_iter().chain(tiled).collect());
        }
        let Some(incoming) = incoming else { return Some(vec![self.plain_attention(attention)]) };
        let room = Room { name: "queries", bytes: 0, row_bytes: q.row_bytes() };
        let rotate = self.rope_append(q, incoming, cache, batch, out).redirected("out", room);
        Some(vec![rotate, self.plain_attention(attention).redirected("q", room)])
    }

    /// For every token of a small step, and for the leading one-token sequences of a large one.
    fn split_attention(self, attention: &Attention, incoming: Option<Incoming>) -> [Launch; 2] {
        let (Attention { q, cache, window, out, .. }, heads) = (*attention, attention.heads());
        let tokens = move |step: Step| if self.class == RowClass::Many { step.sizes.singles } else { step.rows };
        let splits = move |step: Step| {
            let longest = step.sizes.longest.min(window.unwrap_or(usize::MAX));
            longest.div_ceil(STRETCH_POSITIONS).min(STRETCHES / tokens(step).max(1)).max(1)
        };
        let room = Room { name: "stretches", bytes: 4 * STRETCHES * heads * (cache.head_dim + 2), row_bytes: 0 };
        let with_output = |it: Launch| it.unsliced().value("out", out).room(room, "f32").per_step("splits", splits);
        let fours = cache.heads * (heads / cache.heads).div_ceil(4);
        let split = with_output(self.attending("split_attention", attention))
            .set("LANES", (cache.head_dim / 8).next_power_of_two().max(4))
            .with_cache_in_vectors(cache)
            .value("q", q)
            .value("v", incoming.map(|it| it.v))
            .rotating(incoming.map(|it| it.k), incoming.and_then(|it| it.norms), incoming.and_then(|it| it.rotations))
            .groups(move |step| tokens(step) * fours * splits(step))
            .walking(attention, 4, splits);
        let join = with_output(self.launch("join_attention", q))
            .set("THREADS", ATTENTION_THREADS)
            .word("head_dim", cache.head_dim)
            .groups(move |step| if splits(step) > 1 { tokens(step) * heads } else { 0 });
        [split, join]
    }

    fn tiled_attention(self, attention: &Attention) -> Launch {
        let (Attention { q, cache, batch, out, .. }, heads) = (*attention, attention.heads());
        let fits = cache.head_dim.is_multiple_of(16) && cache.head_dim <= WIDEST_MATRIX_HEAD;
        let (launch, tile) = if let Some(side) = self.features.matrix_side.filter(|_| fits) {
            let launch = self.attending("matrix_attention", attention).on_matrices(self.features, side, 4);
            (launch.set("HEAD_DIM", cache.head_dim), 4 * side)
        } else {
            let lanes = cache.head_dim.div_ceil(32).next_power_of_two().max(2);
            let launch = self.attending("tiled_attention", attention).set("LANES", lanes).set("KEYS", 64 / lanes);
            (launch.set("OWN_QUADS", cache.head_dim.div_ceil(4 * lanes)), ATTENTION_THREADS / lanes)
        };
        launch
            .with_cache_in_vectors(cache)
            .quads("q", q, cache.head_dim)
            .viewed("out", View::Quads, out)
            .per_step("singles", |step| step.sizes.singles)
            .per_tile(batch.spans, tile, heads, |step| step.sizes.singles < step.sizes.sequences)
            .walking(attention, tile, |_| 1)
    }
}

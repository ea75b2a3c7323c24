//! Attention, and what fills its cache.

use ternion_plan::{Attention, BLOCK_TOKENS, Batch, Cache, NewKv, RowClass, Select, Store, Value};

use super::Selector;
use crate::launch::{Binding, Launch, Room, RowSlice};
use crate::shader::View;
use crate::watchdog::Work;

const ATTENTION_THREADS: usize = 128;
/// The fused kernels read a head in vectors of eight elements, and no wider one than this.
const WIDEST_HEAD: usize = 576;
/// With a wider one, `split_attention.wgsl` has too few threads to append a key and a value at once.
const WIDEST_APPENDED_HEAD: usize = 4 * ATTENTION_THREADS;
/// The most of a head whose queries and sums a subgroup of `matrix_attention.wgsl` has registers for.
const WIDEST_SLICE: usize = 144;
/// The most stretches that a step's contexts are split into, all together.
const STRETCHES: usize = 64;
/// Contexts are split until there are so many workgroups. Each needs many registers, so more would wait for a turn.
const SPLIT_GROUPS: usize = 256;
/// A shorter stretch would not pay for joining it.
const STRETCH_POSITIONS: usize = 32;
/// In a team of `join_attention.wgsl`.
const JOIN_LANES: usize = 8;
/// The scores that `select.wgsl` holds at once. No context has more positions.
const RANKS: usize = 1 << 24;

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

    /// Binds the keys or the values as `name`, and any scales. `in_octets` is for shaders that take eight at a time.
    fn store(self, name: &'static str, store: Store, in_octets: bool) -> Self {
        let view = match in_octets {
            true => View::Array(if store.scales.is_some() { "vec2u" } else { "vec4u" }),
            false => View::Numbers(store.elements.dtype),
        };
        let launch = self.bind(name, view, Binding::Whole(store.elements)).set("in_octets", in_octets);
        let Some(scales) = store.scales else { return launch.set("quantized", false) };
        let launch = launch.whole(if name == "keys" { "keys_scales" } else { "values_scales" }, scales);
        launch.set("quantized", true).set("GROUP", Store::GROUP).set("LEAST_SCALE_BITS", Store::LEAST_SCALE.to_bits())
    }

    fn cache(self, cache: Cache, in_octets: bool) -> Self {
        self.store("keys", cache.keys, in_octets).store("values", cache.values, in_octets)
    }

    /// For `rope.wgsl`.
    fn rotating(self, incoming: Option<NewKv>, rotations: Option<Value>) -> Self {
        let [q_norm, k_norm] = [0, 1].map(|index| Some(incoming?.norms?[index]));
        let v_norm = incoming.and_then(|it| it.value_norm);
        self.value("k", incoming.map(|it| it.k))
            .value("v_norm", v_norm.map(|norm| norm.weight))
            .float("v_eps", v_norm.map_or(0.0, |norm| norm.eps))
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
        splits: impl Fn(RowSlice) -> usize + Send + Sync + 'static,
    ) -> Self {
        let Attention { cache, window, horizons, .. } = *attention;
        let window = window.map(|window| if horizons.is_some() { 2 * window } else { window });
        // The windows of neighbouring tokens overlap in all but a position each.
        let widest = window.map_or(usize::MAX, |window| window.saturating_add(queries));
        let widest = attention.selection.map_or(widest, |it| it.groups.width * it.size);
        self.work(move |step, groups| {
            let positions = step.sizes.longest.min(widest).div_ceil(splits(step));
            // Of the keys and of the values.
            let elements = groups as f64 * positions as f64 * (cache.keys.head_dim + cache.values.head_dim) as f64;
            Work { multiply_adds: elements * queries as f64, bytes: elements * cache.keys.elements.dtype.size() as f64 }
        })
    }
}

impl Selector {
    fn per_head(self, x: Value, head_dim: usize) -> Launch {
        self.hot_launch("rope_append", x).word("head_dim", head_dim).per_part(x.width / head_dim, 4 * head_dim)
    }

    pub(super) fn rope(self, x: Value, rotations: Value, head_dim: usize, out: Value) -> Launch {
        let launch = self.per_head(x, head_dim).named("rope").rotating(None, Some(rotations));
        launch.value("q", x).value("v", None).value("out", out)
    }

    pub(super) fn append(self, x: Value, store: Store, batch: Batch) -> Launch {
        let head_dim = store.head_dim;
        let launch = self.per_head(x, head_dim).named("append").rotating(None, None);
        launch.paged(batch, x.width / head_dim, false).value("q", None).value("v", x).store("values", store, false)
    }

    pub(super) fn rope_append(self, q: Value, incoming: NewKv, cache: Cache, batch: Batch, out: Value) -> Launch {
        self.per_head(q, cache.keys.head_dim)
            .rotating(Some(incoming), incoming.rotations)
            .paged(batch, cache.heads, false)
            .value("q", q)
            .value("v", incoming.v)
            .value("out", out)
            .cache(cache, false)
    }

    fn attending(self, file: &'static str, attention: &Attention) -> Launch {
        let bias = attention.bias_layout().unwrap_or_default();
        let launch = self.hot_launch(file, attention.q).value("selected", attention.selection.map(|it| it.groups));
        let launch = attention
            .selection
            .into_iter()
            .fold(launch, |launch, it| launch.word("kept", it.kept()).word("selected_size", it.size));
        let launch = attention.relative_bias.into_iter().fold(launch, |launch, entries| {
            let launch = launch.value("relative_bias", entries).word("bias_entries", bias.entries);
            launch.word("bias_own", bias.own).word("bias_stride", bias.token_stride)
        });
        launch
            .set("THREADS", ATTENTION_THREADS)
            .paged(attention.batch, attention.cache.heads, true)
            .word("heads", attention.heads())
            .word("head_dim", attention.cache.keys.head_dim)
            .word("window", attention.window.unwrap_or(usize::MAX))
            .float("scale", attention.scale)
            .value("horizons", attention.horizons)
            .value("sinks", attention.sinks)
            .set("soft_cap", attention.soft_cap.is_some())
            .float("soft_cap", attention.soft_cap.unwrap_or(0.0))
    }

    pub(super) fn plain_attention(self, attention: &Attention) -> Launch {
        let heads = attention.heads();
        self.attending("plain_attention", attention)
            .value("q", attention.q)
            .value("out", attention.out)
            .cache(attention.cache, false)
            .word("value_dim", attention.cache.values.head_dim)
            .groups(move |step| step.rows * heads)
            .walking(attention, 1, |_| 1)
    }

    pub(super) fn attention(self, attention: &Attention, incoming: Option<NewKv>) -> Option<Vec<Launch>> {
        let Attention { q, cache, batch, out, .. } = *attention;
        let fits = |head_dim: usize| head_dim.is_multiple_of(8) && head_dim <= WIDEST_HEAD;
        let is_tuned = cache.common_head_dim().is_some_and(fits);
        // Only a token that is alone has no other's append to wait for. The rows of a draft count as sequences, but share a cache.
        let appends = is_tuned && self.class == RowClass::One && cache.keys.head_dim <= WIDEST_APPENDED_HEAD;
        if let Some(incoming) = incoming.filter(|_| !appends) {
            let room = Room { name: "queries", bytes: 0, row_bytes: q.row_bytes() };
            let rotate = self.rope_append(q, incoming, cache, batch, out).redirected("out", room);
            let attend = self.attention(attention, None)?.into_iter().map(|launch| launch.redirected("q", room));
            return Some([rotate].into_iter().chain(attend).collect());
        }
        if !is_tuned {
            return Some(vec![self.plain_attention(attention)]);
        }
        let tiled = self.takes_tiles(attention).then(|| self.tiled_attention(attention));
        Some(self.split_attention(attention, incoming).into_iter().chain(tiled).collect())
    }

    /// Tokens that each see a selection of their own share no keys.
    fn takes_tiles(self, attention: &Attention) -> bool {
        self.class == RowClass::Many && attention.selection.is_none()
    }

    pub(super) fn select(self, it: &Select) -> Launch {
        let Select { q, keys, batch, selection } = *it;
        let stride = move |step: RowSlice| (step.sizes.longest / selection.size).clamp(1, RANKS);
        let at_once = move |step: RowSlice| step.rows.min(RANKS / stride(step));
        self.launch("select", q)
            .paged(batch, 1, false)
            .store("keys", keys, false)
            .value("q", q)
            .value("out", selection.groups)
            .room(Room { name: "ranks", bytes: 4 * RANKS, row_bytes: 0 }, "u32")
            .word("heads", it.heads())
            .word("head_dim", keys.head_dim)
            .word("kept", selection.kept())
            .word("size", selection.size)
            .per_step("stride", stride)
            .per_step("tokens", |step| step.rows)
            .groups(at_once)
            .work(move |step, groups| {
                let keys_read = (groups * step.rows.div_ceil(at_once(step).max(1)) * stride(step)) as f64;
                Work { multiply_adds: keys_read * q.width as f64, bytes: keys_read * keys.token_bytes() as f64 }
            })
    }

    /// For every token of a small step, and for the leading one-token sequences of a large one.
    fn split_attention(self, attention: &Attention, incoming: Option<NewKv>) -> [Launch; 2] {
        let (Attention { q, cache, window, out, .. }, heads) = (*attention, attention.heads());
        let takes_tiles = self.takes_tiles(attention);
        let tokens = move |step: RowSlice| if takes_tiles { step.sizes.singles } else { step.rows };
        let fours = cache.heads * (heads / cache.heads).div_ceil(4);
        let splits = move |step: RowSlice| {
            let longest = step.sizes.longest.min(window.unwrap_or(usize::MAX));
            let tokens = tokens(step).max(1);
            let useful = (SPLIT_GROUPS / (tokens * fours)).max(2);
            longest.div_ceil(STRETCH_POSITIONS).min(STRETCHES / tokens).min(useful).max(1)
        };
        let room = Room { name: "stretches", bytes: 4 * STRETCHES * heads * (cache.keys.head_dim + 4), row_bytes: 0 };
        let split = self
            .attending("split_attention", attention)
            .value("out", out)
            .room(room, "f32")
            .set("LANES", (cache.keys.head_dim / 8).next_power_of_two().max(4))
            .cache(cache, true)
            .value("q", q)
            .value("v", incoming.map(|it| it.v))
            .rotating(incoming, incoming.and_then(|it| it.rotations))
            .groups(move |step| tokens(step) * fours * splits(step))
            .walking(attention, 4, splits);
        let joiners = heads * cache.keys.head_dim / 4 * JOIN_LANES;
        let join = self
            .hot_launch("join_attention", q)
            .set("THREADS", ATTENTION_THREADS)
            .set("LANES", JOIN_LANES)
            .set("STRETCHES", STRETCHES)
            .viewed("out", View::Quads, out)
            .room(room, "vec4f")
            .per_step("tokens", tokens)
            .word("head_dim", cache.keys.head_dim)
            .word("heads", heads)
            .value("sinks", attention.sinks)
            .groups(
                move |step| if splits(step) > 1 { (tokens(step) * joiners).div_ceil(ATTENTION_THREADS) } else { 0 },
            );
        [split, join].map(|launch| launch.unsliced().per_step("splits", splits))
    }

    /// With the tokens of its tile, which is the largest that the device has room for.
    fn matrix_attention(self, attention: &Attention) -> Option<(Launch, usize)> {
        let (features, head_dim) = (self.features, attention.cache.keys.head_dim);
        let slices = head_dim.div_ceil(WIDEST_SLICE).next_power_of_two();
        let side = features.matrix_side.filter(|_| head_dim.is_multiple_of(16 * slices))?;
        let fits = |&(down, keys): &(usize, usize)| {
            let staged = 2 * (keys * (head_dim + 8) + down * side * (keys + 8));
            let scores = 4 * slices * down * side * (keys + 4);
            // Reductions and flags take less than the last term.
            let has_room = staged + scores + 1024 <= features.shared_bytes;
            has_room && down * slices <= 8 && features.threads_for_subgroups(down * slices) <= features.most_threads
        };
        let (down, keys) = [(4, 32), (4, 16), (2, 32), (2, 16), (1, 16)].into_iter().find(fits)?;
        let launch = self.attending("matrix_attention", attention).on_matrices(features, side, down * slices);
        let launch = launch.set("HEAD_DIM", head_dim).set("SLICES", slices).set("KEYS", keys);
        Some((launch.set("TILE", down * side), down * side))
    }

    fn tiled_attention(self, attention: &Attention) -> Launch {
        let (Attention { q, cache, batch, out, .. }, heads) = (*attention, attention.heads());
        let (launch, tile) = self.matrix_attention(attention).unwrap_or_else(|| {
            let lanes = cache.keys.head_dim.div_ceil(32).next_power_of_two().clamp(2, 16);
            let launch = self.attending("tiled_attention", attention).set("LANES", lanes).set("KEYS", 64 / lanes);
            (launch.set("OWN_QUADS", cache.keys.head_dim.div_ceil(4 * lanes)), ATTENTION_THREADS / lanes)
        });
        launch
            .cache(cache, true)
            .quads("q", q, cache.keys.head_dim)
            .viewed("out", View::Quads, out)
            .per_step("singles", |step| step.sizes.singles)
            .per_tile(batch.spans, tile, heads, |step| step.sizes.singles < step.sizes.sequences)
            .walking(attention, tile, |_| 1)
    }
}

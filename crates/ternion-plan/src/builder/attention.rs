//! Recording attention, and declaring its caches.

use super::Builder;
use crate::{
    Attention, BLOCK_TOKENS, BasicOp, Batch, Cache, CachePool, CacheType, DType, FusedOp, NewKv, Norm, Role, Rows,
    Select, Selection, Store, Value,
};

/// How one layer attends. See [`Attention`] and [`NewKv`].
#[derive(Clone, Copy)]
pub struct AttentionSpec {
    /// Elements in a head of the queries and the keys.
    pub head_dim: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// The earlier positions that a token sees, its own included. With horizons it sees as many later ones.
    pub window: Option<usize>,
    /// For each head of the queries, and of the keys.
    pub norms: Option<[Norm; 2]>,
    /// For each head of the values.
    pub value_norm: Option<Norm>,
    /// From [`Builder::rotations`], and no wider than a head.
    pub rotations: Option<Value>,
    /// From [`Builder::horizons`], if tokens see later ones.
    pub horizons: Option<Value>,
    /// Bounds the scores.
    pub soft_cap: Option<f32>,
    /// From [`Builder::vector`], with a score for each query head.
    pub sinks: Option<Value>,
    /// From [`Builder::vector`] too, or with a row for each token.
    pub relative_bias: Option<Value>,
    /// From [`Builder::select`].
    pub selection: Option<Selection>,
}

impl AttentionSpec {
    /// Causal attention over the whole context, with no norms and no position encoding.
    pub fn new(head_dim: usize, scale: f32) -> Self {
        Self {
            head_dim,
            scale,
            window: None,
            norms: None,
            value_norm: None,
            rotations: None,
            horizons: None,
            soft_cap: None,
            sinks: None,
            relative_bias: None,
            selection: None,
        }
    }
}

impl Builder {
    /// The cosines and sines of the step's positions at these frequencies, in radians a position, times `magnitude`.
    pub fn rotations(&mut self, frequencies: Vec<f32>, magnitude: f32) -> Value {
        self.rotate_by(self.rope_positions, frequencies, magnitude)
    }

    /// Likewise, at the second frequencies throughout a sequence that has `long_from` tokens or more. Two models that share a
    /// device take the length of the first to have one.
    pub fn rotations_by_length(&mut self, frequencies: [Vec<f32>; 2], long_from: usize, magnitude: f32) -> Value {
        self.long_from.get_or_insert(long_from);
        self.rotate_by(self.ports.positions_by_length, frequencies.concat(), magnitude)
    }

    /// For each token, a factor that grows with its position. See [`BasicOp::PositionScales`].
    pub fn position_scales(&mut self, growth: f32, period: usize, is_smooth: bool) -> Value {
        let positions = self.ports.batch.positions;
        self.record(positions, 1, |out| BasicOp::PositionScales { positions, growth, period, is_smooth, out })
    }

    /// Rotations at coordinates that the caller gives, on so many `axes`. Each pair has its axis and its frequency.
    pub fn rotations_on_axes(&mut self, axes: usize, pairs: &[(usize, f32)], magnitude: f32) -> Value {
        let declare = || self.graph.value(Role::Kept, Rows::Tokens, axes, DType::U32);
        let coordinates = *self.inputs.coordinates.get_or_insert_with(declare);
        assert!(coordinates.width == axes && pairs.iter().all(|&(axis, _)| axis < axes));
        let on_axis = |axis| pairs.iter().map(move |&(own, frequency)| if own == axis { frequency } else { 0.0 });
        self.rotate_by(coordinates, (0..axes).flat_map(on_axis).collect(), magnitude)
    }

    /// The last position that each token sees, which the caller gives.
    pub fn horizons(&mut self) -> Value {
        let declare = || self.graph.value(Role::Kept, Rows::Tokens, 1, DType::U32);
        *self.inputs.horizons.get_or_insert_with(declare)
    }

    /// Attention over a cache of its own, which later layers may borrow.
    pub fn attention(&mut self, [q, k, v]: [Value; 3], spec: AttentionSpec) -> (Value, Cache) {
        let cache = self.cache([k, v], spec);
        (self.attention_in(cache, [q, k, v], spec), cache)
    }

    /// Declares a cache for keys and values like these.
    pub fn cache(&mut self, [k, v]: [Value; 2], spec: AttentionSpec) -> Cache {
        let heads = k.width / spec.head_dim;
        assert!(k.width == heads * spec.head_dim && v.width.is_multiple_of(heads));
        let pool = if spec.window.is_some() && self.keeps_caches { CachePool::Window } else { CachePool::Full };
        Cache {
            keys: self.store(pool, heads, k.width / heads),
            values: self.store(pool, heads, v.width / heads),
            heads,
        }
    }

    /// Attention over `cache`, to which the step's keys and values are added first.
    pub fn attention_in(&mut self, cache: Cache, qkv: [Value; 3], spec: AttentionSpec) -> Value {
        let q = self.append(cache, qkv, spec);
        self.attend(q, cache, spec)
    }

    /// Only adds them.
    pub fn fill_cache(&mut self, cache: Cache, [k, v]: [Value; 2], spec: AttentionSpec) {
        // The keys stand in for queries, so that this is one op.
        self.append(cache, [k, k, v], spec);
    }

    /// Returns the queries, normalized and rotated.
    fn append(&mut self, cache: Cache, [q, k, v]: [Value; 3], spec: AttentionSpec) -> Value {
        let batch = self.batch_of(cache);
        if cache.common_head_dim().is_some() {
            let incoming = NewKv { k, v, norms: spec.norms, value_norm: spec.value_norm, rotations: spec.rotations };
            self.record(q, q.width, |out| FusedOp::RopeAppend { q, incoming, cache, batch, out })
        } else {
            let k = self.norm_and_rotate(k, spec.norms.map(|[_, norm]| norm), spec);
            let v = spec.value_norm.map_or(v, |norm| self.rms_norm(v, norm));
            self.ops.push(BasicOp::Append { x: k, store: cache.keys, batch }.into());
            self.ops.push(BasicOp::Append { x: v, store: cache.values, batch }.into());
            self.norm_and_rotate(q, spec.norms.map(|[norm, _]| norm), spec)
        }
    }

    fn batch_of(&self, cache: Cache) -> Batch {
        let Rows::Blocks(pool) = cache.keys.elements.rows else { unreachable!("a cache has a row for each block") };
        self.ports.batch_in(pool)
    }

    /// Attention over an earlier layer's cache. If that layer has a window, this one must have one too.
    pub fn borrowed_attention(&mut self, q: Value, cache: Cache, spec: AttentionSpec) -> Value {
        assert!(cache.keys.elements.rows == Rows::Blocks(CachePool::Full) || spec.window.is_some());
        let q = self.norm_and_rotate(q, spec.norms.map(|[norm, _]| norm), spec);
        self.attend(q, cache, spec)
    }

    fn attend(&mut self, q: Value, cache: Cache, spec: AttentionSpec) -> Value {
        let AttentionSpec {
            head_dim,
            scale,
            window,
            norms,
            value_norm,
            rotations,
            horizons,
            soft_cap,
            sinks,
            relative_bias,
            selection,
        } = spec;
        let (heads, batch) = (q.width / head_dim, self.batch_of(cache));
        assert!(head_dim == cache.keys.head_dim && q.width.is_multiple_of(cache.heads * head_dim));
        assert!(window != Some(0) && rotations.is_none_or(|rotations| rotations.width <= head_dim));
        assert!(norms.iter().flatten().all(|norm| norm.weight.width == head_dim));
        assert!(value_norm.is_none_or(|norm| norm.weight.width == cache.values.head_dim));
        assert!(sinks.is_none_or(|sinks| sinks.width == heads));
        assert!(relative_bias.is_none_or(|bias| bias.width.is_multiple_of(heads)));
        assert!(relative_bias.is_none_or(|bias| bias.rows != Rows::One || bias.width / heads % 2 == 1));
        assert!(selection.is_none() || (window, horizons, relative_bias) == (None, None, None));
        if cache.keys.elements.rows == Rows::Blocks(CachePool::Window) {
            self.window = self.window.max(window);
        }
        self.record(q, heads * cache.values.head_dim, |out| FusedOp::Attention {
            attention: Attention {
                q,
                cache,
                batch,
                scale,
                window,
                horizons,
                soft_cap,
                sinks,
                relative_bias,
                selection,
                out,
            },
            incoming: None,
        })
    }

    /// Caches each token's `key`, and chooses so many `kept` groups of `size` positions for it by its queries. See [`Select`].
    pub fn select(&mut self, q: Value, key: Value, [kept, size]: [usize; 2]) -> Selection {
        assert!(q.width.is_multiple_of(key.width) && q.width <= Select::MAX_QUERY_WIDTH && kept > 0 && size > 0);
        let (keys, batch) = (self.store(CachePool::Full, 1, key.width), self.ports.batch);
        let selection = Selection { groups: self.graph.value(Role::Scratch, q.rows, kept + 1, DType::U32), size };
        self.ops.push(BasicOp::Append { x: key, store: keys, batch }.into());
        self.ops.push(BasicOp::Select(Select { q, keys, batch, selection }).into());
        selection
    }

    /// Each head of `x`, turned by `rotations`.
    pub fn rotate(&mut self, x: Value, head_dim: usize, rotations: Value) -> Value {
        assert!(x.width.is_multiple_of(head_dim) && rotations.width <= head_dim);
        self.record(x, x.width, |out| BasicOp::Rope { x, rotations, head_dim, out })
    }

    /// Declares room for so many `heads`.
    pub(super) fn store(&mut self, pool: CachePool, heads: usize, head_dim: usize) -> Store {
        let role = if self.keeps_caches { Role::Kept } else { Role::Scratch };
        let mut declare =
            |each, dtype| self.graph.value(role.clone(), Rows::Blocks(pool), heads * BLOCK_TOKENS * each, dtype);
        match self.cache_type {
            CacheType::F16 => Store { elements: declare(head_dim, DType::F16), scales: None, head_dim },
            CacheType::Int8 => {
                let elements = declare(head_dim, DType::I8);
                Store { elements, scales: Some(declare(head_dim.div_ceil(Store::GROUP), DType::F16)), head_dim }
            }
        }
    }

    fn norm_and_rotate(&mut self, x: Value, norm: Option<Norm>, spec: AttentionSpec) -> Value {
        let x = norm.map_or(x, |norm| self.rms_norm(x, norm));
        spec.rotations.map_or(x, |rotations| self.rotate(x, spec.head_dim, rotations))
    }

    fn rotate_by(&mut self, positions: Value, frequencies: Vec<f32>, magnitude: f32) -> Value {
        let frequencies = self.graph.constant(frequencies);
        let width = 2 * frequencies.width / positions.width;
        self.record(positions, width, |out| BasicOp::Rotations { positions, frequencies, magnitude, out })
    }
}

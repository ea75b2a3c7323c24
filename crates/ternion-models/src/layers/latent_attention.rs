//! Latent attention. The cache has only each token's latent and one rotary key. What would expand the latent into each head's key is
//! applied to the queries instead, and what would give its value is applied after the sum.

use ternion_formats::rows::{of_part, select_rows, with_pairs_apart};
use ternion_plan::{Error, LatentShape, Layout, LinearLayer, Matrix, Norm, Projection, Store, Value};

use super::{Net, Recorded, Rope};

/// Of the two inner norms, whatever the model's other norms have.
const EPS: f32 = 1e-6;

#[derive(Clone, Debug)]
pub struct LatentAttention {
    /// The width of the residual stream.
    pub hidden_size: usize,
    pub shape: LatentShape,
    /// The width that queries pass through, if they have two projections.
    pub query_rank: Option<usize>,
    /// It turns all of the rotary key, and the end of each query.
    pub rope: Rope,
    /// Whether it pairs neighbours. The rows are then reordered as they load.
    pub is_interleaved: bool,
    /// Multiplies the scores.
    pub scale: f32,
    /// If set, queries are multiplied by `1 + growth * ln(1 + floor(position / period))`: that growth and that period.
    pub growth: Option<(f32, usize)>,
    /// Whether the projections that read or write the residual stream have biases, but for one that gives whole queries.
    pub bias: bool,
    /// Whether `kv_b_proj` is one matrix in every checkpoint, so that it is quantized and converted whole.
    pub has_joined_maps: bool,
}

/// What all layers share in a step.
#[derive(Clone, Copy)]
pub struct LatentStep {
    rotations: Value,
    heads: Value,
    scales: Option<Value>,
}

/// A layer's cache, and what fills it.
#[derive(Clone, Copy)]
pub struct LatentCache {
    store: Store,
    /// To the latent, and to the rotary key.
    layers: [LinearLayer; 2],
    norm: Norm,
}

impl LatentCache {
    /// Adds the tokens of `x`, and attends to nothing.
    pub fn fill(self, net: &mut Net<'_>, x: Value, rotations: Value) {
        let parts = net.plan.project(x, self.layers);
        net.plan.append_latent(self.store, parts, self.norm, rotations);
    }
}

impl LatentAttention {
    pub fn step(&self, net: &mut Net<'_>) -> LatentStep {
        LatentStep {
            rotations: self.rope.rotations(net),
            heads: net.plan.every_head(self.shape.heads),
            scales: self.growth.map(|(growth, period)| net.plan.position_scales(growth, period, false)),
        }
    }

    /// That of the layer's `self_attn`, whose input is like `x`.
    pub fn cache(&self, net: &mut Net<'_>, x: Value) -> Recorded<LatentCache> {
        let LatentShape { latent, .. } = self.shape;
        let parts = self.load_parts(net, "self_attn.kv_a_proj_with_mqa", x, [1, latent], self.bias)?;
        Ok(LatentCache {
            store: net.plan.latent_cache(self.rope.width + latent),
            layers: parts.map(|part| net.plan.layer(part, 1.0)),
            norm: net.norm("self_attn.kv_a_layernorm", latent, EPS)?,
        })
    }

    /// The whole block.
    pub fn forward(&self, net: &mut Net<'_>, x: Value, cache: LatentCache, step: LatentStep) -> Recorded {
        let [to_latent, to_key] = cache.layers;
        let query_shape = [self.shape.heads, self.shape.key];
        let [latent, key, unturned, rotary] = match self.query_rank {
            Some(rank) => {
                let narrowing = net.layer("self_attn.q_a_proj", [x.width, rank], self.bias)?;
                let [latent, key, h] = net.plan.project(x, [to_latent, to_key, narrowing]);
                let h = net.rms_norm("self_attn.q_a_layernorm", h, EPS)?;
                let parts = self.load_parts(net, "self_attn.q_b_proj", h, query_shape, false)?;
                let [unturned, rotary] = net.project(h, parts);
                [latent, key, unturned, rotary]
            }
            None => {
                let parts = self.load_parts(net, "self_attn.q_proj", x, query_shape, false)?;
                let [unturned, rotary] = parts.map(|part| net.plan.layer(part, 1.0));
                net.plan.project(x, [to_latent, to_key, unturned, rotary])
            }
        };
        let [unturned, rotary] = [unturned, rotary].map(|q| step.scales.map_or(q, |it| net.plan.multiply(q, it)));
        let [of_queries, of_values] = self.load_maps(net, latent)?;
        net.plan.append_latent(cache.store, [latent, key], cache.norm, step.rotations);
        let absorbed = net.plan.project_heads(unturned, of_queries, step.heads);
        let h = net.plan.latent_attention(cache.store, [absorbed, rotary], step.rotations, self.scale);
        let h = net.plan.project_heads(h, of_values, step.heads);
        net.linear("self_attn.o_proj", h, self.hidden_size, self.bias)
    }

    /// See [`ternion_plan::WeightSource::latent_maps`].
    fn load_maps(&self, net: &Net<'_>, latent: Value) -> Recorded<[Matrix; 2]> {
        let LatentShape { heads, key, value, .. } = self.shape;
        if !self.has_joined_maps {
            return net.weights.latent_maps(&net.path("self_attn"), self.shape);
        }
        let whole = net.load("self_attn.kv_b_proj", latent, heads * (key + value), false)?;
        if whole.basis.is_some() || whole.low_rank.is_some() || matches!(whole.matrix.layout, Layout::Ternary(_)) {
            return Err(Error::Weights(
                "`kv_b_proj` may not be ternary, or have act-order, a rotation or an adapter".into(),
            ));
        }
        Ok(ternion_formats::latent::split(&whole.matrix, self.shape))
    }

    /// Cuts a projection to so many `heads`, each of which has `unturned` elements and then those that RoPE turns, into those two.
    fn load_parts(
        &self,
        net: &Net<'_>,
        module: &str,
        x: Value,
        [heads, unturned]: [usize; 2],
        biased: bool,
    ) -> Recorded<[Projection; 2]> {
        let turned = self.rope.width;
        let whole = net.load(module, x, heads * (unturned + turned), biased)?;
        let [plain, rotary] = [0, 1].map(|part| select_rows(&whole, &of_part(heads, &[unturned, turned], part)));
        Ok([plain, if self.is_interleaved { with_pairs_apart(&rotary, turned, turned) } else { rotary }])
    }
}

//! Attention in which each token gives its heads a bias for every distance and a sink, and the convolutions around it.

use ternion_formats::rows::select_rows;
use ternion_plan::{Activation, AttentionSpec, LinearLayer, Norm, Value};

use super::Inkling;
use crate::layers::{Attention, Net, Recorded};

#[derive(Clone, Debug)]
pub struct RelativeAttention {
    pub heads: Attention,
    pub window: Option<usize>,
    /// The *features* of a head, which weigh as many biases for each distance.
    pub features: usize,
    /// The distances that have a bias.
    pub extent: usize,
    /// The greatest length of a query or a key, and that of a head's features.
    pub longest: [f32; 2],
}

pub struct AttentionLayers {
    /// To the queries, the gate, the features and the sinks.
    of_query: [LinearLayer; 4],
    key_value: [KeyOrValue; 2],
    /// For the queries and the features, before they are clipped.
    gains: [Value; 2],
    /// For each feature, a zero for what is further, and then the biases from the furthest distance. A last row takes off the sink.
    biases: Value,
    /// Zeros, since the sinks have been taken off every score instead.
    sinks: Value,
    value_norm: Norm,
    output: LinearLayer,
}

struct KeyOrValue {
    projection: LinearLayer,
    smoothing: Smoothing,
    /// In a layer with no window, the projection to what each token adds to the taps of each head.
    own_taps: Option<LinearLayer>,
}

/// A causal convolution of each channel, with the input and a factor folded into its weights, as `[channel][tap]`.
pub struct Smoothing {
    weights: Vec<f32>,
    taps: usize,
}

impl Smoothing {
    pub fn load(net: &Net<'_>, module: &str, channels: usize, taps: usize) -> Recorded<Self> {
        Ok(Self::new(net.convolution(module, channels, taps)?, taps, ((taps + 1) as f32).sqrt().recip()))
    }

    fn new(mut weights: Vec<f32>, taps: usize, factor: f32) -> Self {
        weights.chunks_mut(taps).for_each(|channel| channel[taps - 1] += 1.0);
        Self { weights: weights.iter().map(|weight| weight * factor).collect(), taps }
    }

    pub fn apply(&self, net: &mut Net<'_>, x: Value) -> Value {
        net.plan.convolve(x, &self.weights, None, false)
    }

    /// With `own` added to the weights: for each tap, a number for each head.
    fn apply_with(&self, net: &mut Net<'_>, x: Value, own: Value) -> Value {
        let Self { ref weights, taps } = *self;
        // One copy of the channels for each tap, in which only that tap counts.
        let picking = |tap: usize| Vec::from_iter((0..taps).map(|other| f32::from(other == tap))).repeat(x.width);
        let copies = net.plan.repeat(x, taps);
        let history = net.plan.convolve(copies, &Vec::from_iter((0..taps).flat_map(picking)), None, false);
        let fixed = net.plan.vector(transposed(weights, taps));
        let terms = [fixed, own].map(|weights| net.plan.multiply(history, weights));
        let terms = net.plan.add(terms[0], terms[1]);
        net.plan.sum_parts(terms, taps, 1.0)
    }
}

/// The columns of a grid whose rows are `cols` long, as rows.
fn transposed(grid: &[f32], cols: usize) -> Vec<f32> {
    (0..cols).flat_map(|col| grid.iter().skip(col).step_by(cols).copied()).collect()
}

impl RelativeAttention {
    pub(super) fn load(&self, net: &mut Net<'_>, model: &Inkling) -> Recorded<AttentionLayers> {
        let Self { heads: Attention { hidden_size, heads, head_dim, .. }, features, extent, .. } = *self;
        let mut layer = |module, width| net.layer(&format!("attn.{module}"), [hidden_size, width], false);
        let of_query = [
            layer("wq_du", heads * head_dim)?,
            layer("gate_attn", heads * head_dim)?,
            layer("wr_du", heads * features)?,
            layer("attn_sink_proj", heads)?,
        ];
        let stored = net.grid("attn.rel_logits_proj.proj", features, extent)?;
        let stored = if model.is_gguf { transposed(&stored, features) } else { stored };
        let biases =
            stored.chunks(extent).flat_map(|of_feature| [0.0].into_iter().chain(of_feature.iter().rev().copied()));
        let gains =
            [net.grid("attn.q_l2_clip.scale", heads, head_dim)?, net.grid("attn.rel_l2_clip.scale", heads, features)?];
        Ok(AttentionLayers {
            of_query,
            key_value: [self.load_key_or_value(net, model, "k")?, self.load_key_or_value(net, model, "v")?],
            gains: gains.map(|gains| net.plan.vector(gains)),
            biases: net.plan.vector(biases.chain(vec![-1.0; extent + 1]).collect()),
            sinks: net.plan.vector(vec![0.0; heads]),
            value_norm: net.bare_norm(head_dim, model.decoder.eps),
            output: net.layer("attn.wo_ud", [heads * head_dim, hidden_size], false)?,
        })
    }

    fn load_key_or_value(
        &self,
        net: &mut Net<'_>,
        &Inkling { taps, is_gguf, .. }: &Inkling,
        which: &str,
    ) -> Recorded<KeyOrValue> {
        let Attention { hidden_size, kv_heads, head_dim, .. } = self.heads;
        let (module, channels) = (format!("attn.{which}_sconv"), kv_heads * head_dim);
        let projection = net.layer(&format!("attn.w{which}_dv"), [hidden_size, channels], false)?;
        if self.window.is_some() {
            return Ok(KeyOrValue {
                projection,
                smoothing: Smoothing::load(net, &module, channels, taps)?,
                own_taps: None,
            });
        }
        // Both are stored from the newest tap, but for GGUF's fixed ones.
        let weights = match is_gguf {
            true => net.convolution(&module, channels, taps)?,
            false => {
                let newest_first = net.grid(&format!("{module}.static_w"), taps, channels)?;
                transposed(&Vec::from_iter(newest_first.chunks(channels).rev()).concat(), channels)
            }
        };
        let stored = net.projection(&format!("{module}.weight_proj"), [hidden_size, kv_heads * taps], false)?;
        let rows = (0..taps).rev().flat_map(|age| (0..kv_heads).map(move |head| head * taps + age));
        let factor = ((2 * taps + 1) as f32).sqrt().recip();
        let own_taps = net.plan.layer(select_rows(&stored, &Vec::from_iter(rows.map(|row| row..row + 1))), factor);
        Ok(KeyOrValue { projection, smoothing: Smoothing::new(weights, taps, factor), own_taps: Some(own_taps) })
    }

    /// `inputs` has one for the queries, the keys and the values, or one for each, as it has with no window. `growth` has each token's factor.
    pub fn forward(&self, net: &mut Net<'_>, layers: &AttentionLayers, inputs: &[Value], growth: Value) -> Value {
        let Attention { heads, kv_heads, head_dim, scale, .. } = self.heads;
        let [q, gate, features, sinks] = net.plan.project(inputs[0], layers.of_query);
        let [key, value] = &layers.key_value;
        let apart = |it: &KeyOrValue, x, net: &mut Net<'_>| match it.own_taps {
            Some(own_taps) => {
                let [h, own] = net.plan.project(x, [it.projection, own_taps]);
                (h, Some(own))
            }
            None => (net.plan.project(x, [it.projection])[0], None),
        };
        let [k, v] = match *inputs {
            [_, of_key, of_value] => [apart(key, of_key, net), apart(value, of_value, net)],
            _ => net.plan.project(inputs[0], [key.projection, value.projection]).map(|h| (h, None)),
        };
        let [v, k] = [(value, v), (key, k)].map(|(it, (h, own))| match own {
            Some(own) => it.smoothing.apply_with(net, h, own),
            None => it.smoothing.apply(net, h),
        });

        let growth = self.window.is_none().then_some(growth);
        let k = clipped(net, k, kv_heads, self.longest[0], None);
        let [q, features] = [0, 1].map(|which| {
            let x = net.plan.multiply([q, features][which], layers.gains[which]);
            clipped(net, x, heads, self.longest[which], growth)
        });
        let shares = net.plan.join(features, sinks, heads);
        let spec = AttentionSpec {
            window: self.window,
            value_norm: Some(layers.value_norm),
            sinks: Some(layers.sinks),
            relative_bias: Some(net.plan.weighted_sum(layers.biases, shares, self.features + 1)),
            ..AttentionSpec::new(head_dim, scale)
        };
        let (h, _) = net.plan.attention([q, k, v], spec);
        let h = net.plan.gate(Activation::Sigmoid, gate, h);
        net.plan.project(h, [layers.output])[0]
    }
}

/// Each of the `heads` of `x`, shortened if it is longer than `longest`, and then times its token's `growth`.
fn clipped(net: &mut Net<'_>, x: Value, heads: usize, longest: f32, growth: Option<Value>) -> Value {
    let most_square = longest * longest / (x.width / heads) as f32;
    let squares = net.plan.mean_products(x, x, heads);
    let factors = net.plan.inverse_root(squares, most_square);
    let factors = net.plan.scale(factors, most_square.sqrt());
    let factors = growth.map_or(factors, |growth| net.plan.multiply(factors, growth));
    net.plan.multiply(x, factors)
}

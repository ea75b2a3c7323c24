//! Inkling 2 with a loop: a mixture of experts whose middle layers run several times, each pass with its own caches.
//!
//! There is no plain residual stream and no RoPE. A block reads a learned mix of the sums of earlier *stages*, which are runs of
//! layers. A later pass starts again from the loop's input, and gates in *messages* from the pass before. Short convolutions follow
//! the keys, the values and each block. Weights have the names of the published checkpoint, which transformers also saves.

mod attention;
mod formats;
mod residuals;

use ternion_plan::{ExpertLayers, LinearLayer, Norm};

use self::attention::{AttentionLayers, RelativeAttention, Smoothing};
use self::residuals::{MessageGate, Sources};
use super::prelude::*;

pub const FAMILY: Family = Family {
    stop_token: Some(200_006),
    safetensors: formats::SAFETENSORS,
    gguf: Some(GgufForm { keys: formats::GGUF_KEYS, ..GgufForm::new(&["inkling2_loop"], formats::from_gguf) }),
    ..Family::new(&["inkling2_loop", "inkling2_loop_text"], formats::defaults, formats::from_config)
};

#[derive(Debug)]
struct Inkling {
    decoder: Decoder,
    /// Each layer's.
    attention: Vec<RelativeAttention>,
    /// With no window, queries and features grow by this share of the logarithm of the position, from this position on.
    growth: (f32, usize),
    experts: Experts,
    /// The layers of a stage.
    stage_layers: usize,
    looped: Loop,
    /// Those of every convolution.
    taps: usize,
    /// Whether the small tensors lie as llama.cpp has them.
    is_gguf: bool,
}

/// Its layers are whole stages, and not the first.
#[derive(Clone, Debug)]
struct Loop {
    layers: std::ops::Range<usize>,
    passes: usize,
    /// The inner width of a message's gate.
    rank: usize,
}

/// One layer's weights, which all of its passes share.
struct Layer {
    /// The queries that mix the input of attention, which the first layer has no need of, and that of the experts.
    attention_queries: Option<Vec<f32>>,
    experts_query: Vec<f32>,
    /// For the inputs of the queries, the keys and the values. A layer with a window has one for all.
    input_norms: Vec<Norm>,
    attention: AttentionLayers,
    after_attention: Smoothing,
    experts_norm: Norm,
    router: LinearLayer,
    router_bias: Value,
    experts: ExpertLayers,
    after_experts: Smoothing,
    /// In the loop: the queries of its messages and their gates, for those three inputs and then for that of the experts.
    messages: Option<(Vec<f32>, Vec<MessageGate>)>,
}

/// Where a pass has come to.
#[derive(Clone)]
struct Depth {
    /// The normalized sums of the stages that are complete.
    stages: Vec<Value>,
    /// The sum of the stage that is under way.
    sum: Value,
}

impl Network for Inkling {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn forward(&self, net: &mut Net<'_>) -> Recorded {
        let Self { decoder, looped: Loop { layers: looped, passes, .. }, .. } = self;
        let (table, x) = decoder.embed(net)?;
        let mut depth = Depth { stages: Vec::new(), sum: net.rms_norm("model.embed_norm", x, decoder.eps)? };
        let mut message_queries = self.message_queries(net)?.into_iter();
        let load = |layer| self.load(net, layer, looped.contains(&layer).then(|| message_queries.next()).flatten());
        let layers = (0..decoder.layers).map(load).collect::<Recorded<Vec<_>>>()?;
        let growth = net.plan.position_scales(self.growth.0, self.growth.1, true);
        let run = |net: &mut Net<'_>, range, depth: &mut Depth, earlier: Option<Sources>| {
            for index in range {
                net.enter_layer(index, depth.sum);
                self.layer(net, index, &layers[index], depth, earlier, growth);
            }
        };
        run(net, 0..looped.start, &mut depth, None);
        let (start, mut earlier) = (depth.clone(), None);
        for pass in 1..=*passes {
            depth = start.clone();
            run(net, looped.clone(), &mut depth, earlier);
            // The stage that the pass has closed first is the loop's input, and no message.
            earlier = (pass < *passes).then(|| Sources::new(net, &depth.stages[start.stages.len() + 1..], depth.sum).0);
        }
        run(net, looped.end..decoder.layers, &mut depth, None);

        let (sources, _) = Sources::new(net, &depth.stages, depth.sum);
        net.leave_layers();
        let query = net.numbers("model.attn_res.output_query", decoder.hidden_size)?;
        let x = sources.mix(net, &query);
        decoder.head(net, table, x[0])
    }

    fn export(&self, mlx: &mut Export<'_>) -> Result<()> {
        mlx.lacks("looped layers", true);
        Ok(())
    }
}

impl Inkling {
    fn load(&self, net: &mut Net<'_>, layer: usize, message_queries: Option<Vec<f32>>) -> Recorded<Layer> {
        let Decoder { hidden_size: width, eps, .. } = self.decoder;
        let attention = &self.attention[layer];
        let norms: &[&str] =
            if attention.window.is_some() { &["attn_norm"] } else { &["q_input_norm", "k_input_norm", "v_input_norm"] };
        net.leave_layers();
        let attention_queries = (layer > 0).then(|| self.attention_queries(net, layer, norms.len())).transpose()?;
        let experts_query = self.experts_query(net, layer)?;
        net.name_layer(layer);
        let mut gate = |part| MessageGate::load(net, &format!("controllers.{part}"), [width, self.looped.rank], eps);
        let gates = |queries| {
            Recorded::Ok((queries, ["attn", "k", "v", "mlp"].map(&mut gate).into_iter().collect::<Recorded<_>>()?))
        };
        let messages = message_queries.map(gates).transpose()?;
        let router = net.router("mlp.gate", [width, self.experts.count])?;
        Ok(Layer {
            attention_queries,
            experts_query,
            input_norms: norms.iter().map(|module| net.norm(module, width, eps)).collect::<Recorded<_>>()?,
            attention: attention.load(net, self)?,
            after_attention: Smoothing::load(net, "attn_sconv", width, self.taps)?,
            experts_norm: net.norm("mlp_norm", width, eps)?,
            router: net.plan.layer(router, 1.0),
            router_bias: net
                .vector(if self.is_gguf { "mlp.router_bias" } else { "mlp.gate.bias" }, self.experts.count)?,
            experts: self.experts.load(net, "mlp", width)?,
            after_experts: Smoothing::load(net, "mlp_sconv", width, self.taps)?,
            messages,
        })
    }

    /// `earlier` has what the messages are mixed from, in a pass after the first.
    fn layer(
        &self,
        net: &mut Net<'_>,
        index: usize,
        layer: &Layer,
        depth: &mut Depth,
        earlier: Option<Sources>,
        growth: Value,
    ) {
        let (sources, normed_sum) = Sources::new(net, &depth.stages, depth.sum);
        let mut inputs = layer.attention_queries.as_ref().map_or(vec![depth.sum], |queries| sources.mix(net, queries));
        let messages = earlier.zip(layer.messages.as_ref());
        if let Some((earlier, (queries, gates))) = messages {
            let pairs = inputs.iter().copied().cycle().zip(earlier.mix(net, &queries[..3 * self.decoder.hidden_size]));
            inputs = MessageGate::apply_all(net, &gates[..3], &Vec::from_iter(pairs));
        }
        let count = inputs.len().max(layer.input_norms.len());
        let inputs = inputs.iter().cycle().zip(layer.input_norms.iter().cycle()).take(count);
        let inputs = Vec::from_iter(inputs.map(|(&x, &norm)| net.plan.rms_norm(x, norm)));
        let h = self.attention[index].forward(net, &layer.attention, &inputs, growth);
        let h = layer.after_attention.apply(net, h);
        if index.is_multiple_of(self.stage_layers) {
            depth.stages.push(normed_sum);
            depth.sum = h;
        } else {
            depth.sum = net.plan.add(depth.sum, h);
        }

        let mut x = Sources::new(net, &depth.stages, depth.sum).0.mix(net, &layer.experts_query)[0];
        if let Some((earlier, (queries, gates))) = messages {
            let message = earlier.mix(net, &queries[3 * self.decoder.hidden_size..])[0];
            x = MessageGate::apply_all(net, &gates[3..], &[(x, message)])[0];
        }
        let x = net.plan.rms_norm(x, layer.experts_norm);
        let [logits] = net.plan.project(x, [layer.router]);
        let router = self.experts.sigmoid(net, logits, Some(layer.router_bias), None);
        let h = net.plan.moe(x, router, layer.experts, None);
        let h = layer.after_experts.apply(net, h);
        depth.sum = net.plan.add(depth.sum, h);
    }
}

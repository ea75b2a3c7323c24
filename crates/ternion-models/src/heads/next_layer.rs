//! The multi-token prediction layer of DeepSeek V3 and GLM: one more of the model's own layers, stored as the one after the last.
//!
//! Its input is as in [`super::mtp`]. A checkpoint may repeat the model's embedding and head in it, and those copies are not read.

use ternion_formats::gguf::Names;
use ternion_plan::Value;

use super::mtp::Entrance;
use super::{Head, Step, follow_model, lacks, last_states};
use crate::families::deepseek_v3::Mlp;
use crate::layers::{Attention, Decoder, LatentAttention, Net, Recorded, Trace};

pub const GGUF_NAMES: Names = &[
    ("eh_proj", "nextn.eh_proj"),
    ("enorm", "nextn.enorm"),
    ("hnorm", "nextn.hnorm"),
    ("shared_head.norm", "nextn.shared_head_norm"),
];

pub struct NextLayer {
    pub decoder: Decoder,
    pub attention: Attending,
    pub block: Mlp,
}

pub enum Attending {
    Grouped(Attention),
    Latent(LatentAttention),
}

impl Head for NextLayer {
    fn record(&self, net: &mut Net<'_>, model: &Trace) -> Recorded {
        let decoder = &self.decoder;
        net.enter(&format!("model.layers.{}.", decoder.layers));
        let entrance = Entrance::load(net, decoder, ["enorm", "hnorm", "eh_proj", "input_layernorm"])?;
        let (states, x, h) = self.attend(net, model, entrance)?;
        let x = net.plan.add(x, h);
        let x = self.block.residual(net, decoder, decoder.layers, x)?;
        let x = net.rms_norm("shared_head.norm", x, decoder.eps)?;
        net.plan.pass_on(x, states);
        Ok(model.unembedding.as_ref().ok_or_else(|| lacks("head"))?.apply(net, states))
    }

    fn first_module(&self) -> Option<String> {
        Some(format!("model.layers.{}.eh_proj", self.decoder.layers))
    }
}

impl NextLayer {
    /// What the step passes on to the next, the residual stream, and what attention adds to that.
    fn attend(&self, net: &mut Net<'_>, model: &Trace, entrance: Entrance) -> Recorded<(Value, Value, Value)> {
        let embedding = model.embedding.as_ref().ok_or_else(|| lacks("embedding"))?;
        let of_model = last_states(net, model)?;
        let inputs = |net: &mut Net<'_>, embeddings, states| entrance.apply(net, embeddings, states);
        match &self.attention {
            Attending::Grouped(attention) => {
                let Step { states, residual, input, key_value: [k, v], cache, spec } =
                    follow_model(net, embedding, attention, of_model, inputs)?;
                let q = net.plan.layer(attention.load_query(net, "self_attn", input)?, 1.0);
                let qkv = net.plan.project(input, [q, k, v]);
                let h = net.plan.attention_in(cache, qkv, spec);
                Ok((states, residual, attention.output(net, "self_attn", h)?))
            }
            Attending::Latent(attention) => {
                let embeddings = embedding.of_next_tokens(net);
                let rotations = attention.rope.rotations(net);
                let (_, h) = inputs(net, embeddings, of_model);
                let cache = attention.cache(net, h)?;
                cache.fill(net, h, rotations);
                let [states, own_states] = net.plan.end_following(of_model);

                let embeddings = embedding.of_tokens(net);
                let step = attention.step(net);
                let (residual, h) = inputs(net, embeddings, own_states);
                Ok((states, residual, attention.forward(net, h, cache, step)?))
            }
        }
    }
}

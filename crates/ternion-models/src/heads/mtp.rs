//! The multi-token prediction layer of Qwen3-Next and Qwen3.5: one more layer of full attention, with a cache of its own.
//!
//! Its input is a projection of the next token's embedding and the last hidden state, in that order. It shares the model's
//! embedding and head. In GGUF it is the block after the last.

use ternion_formats::gguf::Names;
use ternion_plan::{Activation, Value};

use super::{Head, Step, follow_model, lacks, last_states};
use crate::families::qwen2_moe::Mlp;
use crate::layers::{Attention, Decoder, Net, Recorded, Trace};

/// A checkpoint has the head if it has this.
pub const FIRST_MODULE: &str = "mtp.fc";

pub const GGUF_NAMES: Names = &[
    ("fc", "nextn.eh_proj"),
    ("pre_fc_norm_embedding", "nextn.enorm"),
    ("pre_fc_norm_hidden", "nextn.hnorm"),
    ("norm", "nextn.shared_head_norm"),
];

pub struct Mtp {
    pub decoder: Decoder,
    pub attention: Attention,
    pub block: Mlp,
}

impl Head for Mtp {
    fn record(&self, net: &mut Net<'_>, model: &Trace) -> Recorded {
        let Self { decoder, attention, block } = self;
        let Decoder { hidden_size, eps, .. } = *decoder;
        let embedding = model.embedding.as_ref().ok_or_else(|| lacks("embedding"))?;
        let embedding_norm = net.norm("mtp.pre_fc_norm_embedding", hidden_size, eps)?;
        let state_norm = net.norm("mtp.pre_fc_norm_hidden", hidden_size, eps)?;
        let projection = net.layer(FIRST_MODULE, [2 * hidden_size, hidden_size], false)?;
        let last_norm = net.norm("mtp.norm", hidden_size, eps)?;
        net.enter("mtp.layers.0.");
        let input_norm = net.norm("input_layernorm", hidden_size, eps)?;
        // The residual stream, and the input of attention.
        let inputs = |net: &mut Net<'_>, embeddings: Value, states: Value| {
            let embeddings = net.plan.rms_norm(embeddings, embedding_norm);
            let states = net.plan.rms_norm(states, state_norm);
            let both = net.plan.join(embeddings, states, 1);
            let [x] = net.plan.project(both, [projection]);
            (x, net.plan.rms_norm(x, input_norm))
        };

        let of_model = last_states(net, model)?;
        let Step { states, residual: x, input: h, key_value: [k, v], cache, spec } =
            follow_model(net, embedding, attention, of_model, inputs)?;
        let halves = (attention.heads, [attention.head_dim; 2]);
        let [q, gate] =
            net.load_split("self_attn.q_proj", h, halves, attention.qkv_bias)?.map(|it| net.plan.layer(it, 1.0));
        let [q, k, v, gate] = net.plan.project(h, [q, k, v, gate]);
        let h = net.plan.attention_in(cache, [q, k, v], spec);
        let h = net.plan.gate(Activation::Sigmoid, gate, h);
        let h = attention.output(net, "self_attn", h)?;
        let x = net.plan.add(x, h);
        let x = block.residual(net, decoder, decoder.layers, x)?;
        let x = net.plan.rms_norm(x, last_norm);
        net.plan.pass_on(x, states);
        Ok(model.unembedding.as_ref().ok_or_else(|| lacks("head"))?.apply(net, states))
    }
}

//! The multi-token prediction layer of Qwen3-Next and Qwen3.5: one more layer of full attention, with a cache of its own.
//!
//! Its input is a projection of the next token's embedding and the last hidden state, in that order. It shares the model's
//! embedding and head. In GGUF it is the block after the last.

use ternion_formats::gguf::Names;
use ternion_plan::{LinearLayer, Norm, Value};

use super::{Head, Step, follow_model, lacks, last_states};
use crate::families::qwen2_moe::Mlp;
use crate::families::qwen3_next::{gated_output, query_and_gate};
use crate::layers::{Attention, Decoder, Net, Recorded, Trace};

const FIRST_MODULE: &str = "mtp.fc";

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

/// What such a layer does before its attention.
#[derive(Clone, Copy)]
pub(super) struct Entrance {
    embedding_norm: Norm,
    state_norm: Norm,
    projection: LinearLayer,
    input_norm: Norm,
}

impl Entrance {
    /// `modules` are in the order of the fields.
    pub fn load(net: &mut Net<'_>, &Decoder { hidden_size, eps, .. }: &Decoder, modules: [&str; 4]) -> Recorded<Self> {
        Ok(Self {
            embedding_norm: net.norm(modules[0], hidden_size, eps)?,
            state_norm: net.norm(modules[1], hidden_size, eps)?,
            projection: net.layer(modules[2], [2 * hidden_size, hidden_size], false)?,
            input_norm: net.norm(modules[3], hidden_size, eps)?,
        })
    }

    /// The residual stream, and the input of attention.
    pub fn apply(self, net: &mut Net<'_>, embeddings: Value, states: Value) -> (Value, Value) {
        let embeddings = net.plan.rms_norm(embeddings, self.embedding_norm);
        let states = net.plan.rms_norm(states, self.state_norm);
        let both = net.plan.join(embeddings, states, 1);
        let [x] = net.plan.project(both, [self.projection]);
        (x, net.plan.rms_norm(x, self.input_norm))
    }
}

/// The attention of a head's own `step`.
pub(super) fn gated_attention<R>(net: &mut Net<'_>, attention: &Attention, step: &Step<R>) -> Recorded {
    let Step { input, key_value: [k, v], cache, spec, .. } = *step;
    let [q, gate] = query_and_gate(net, attention, input)?.map(|it| net.plan.layer(it, 1.0));
    let [q, k, v, gate] = net.plan.project(input, [q, k, v, gate]);
    let h = net.plan.attention_in(cache, [q, k, v], spec);
    gated_output(net, attention, gate, h)
}

impl Head for Mtp {
    fn first_module(&self) -> Option<String> {
        Some(FIRST_MODULE.into())
    }

    fn record(&self, net: &mut Net<'_>, model: &Trace) -> Recorded {
        let Self { decoder, attention, block } = self;
        let embedding = model.embedding.as_ref().ok_or_else(|| lacks("embedding"))?;
        let modules =
            ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", FIRST_MODULE, "mtp.layers.0.input_layernorm"];
        let entrance = Entrance::load(net, decoder, modules)?;
        let last_norm = net.norm("mtp.norm", decoder.hidden_size, decoder.eps)?;
        net.enter("mtp.layers.0.");
        let inputs = |net: &mut Net<'_>, embeddings, states| entrance.apply(net, embeddings, states);

        let of_model = last_states(net, model)?;
        let step = follow_model(net, embedding, attention, of_model, inputs)?;
        let (h, Step { states, residual: x, .. }) = (gated_attention(net, attention, &step)?, step);
        let x = net.plan.add(x, h);
        let x = block.residual(net, decoder, decoder.layers, x)?;
        let x = net.plan.rms_norm(x, last_norm);
        net.plan.pass_on(x, states);
        Ok(model.unembedding.as_ref().ok_or_else(|| lacks("head"))?.apply(net, states))
    }
}

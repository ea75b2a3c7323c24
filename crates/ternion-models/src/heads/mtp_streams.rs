//! The multi-token prediction layer of Qwen4. Its states are all of the residual streams, before their last mix.
//!
//! Each stream is projected by itself, and the next token's embedding joins them all. The layer has an indexer, which is not read: it
//! attends to its whole context, which is the same until that exceeds the indexer's budget.

use ternion_plan::Value;

use super::mtp::gated_attention;
use super::{Head, follow_model, lacks};
use crate::families::qwen2_moe::Mlp;
use crate::layers::{Attention, Net, Recorded, Streams, Trace};

const FIRST_MODULE: &str = "mtp.fc_hidden";

pub struct MtpStreams {
    pub streams: Streams,
    pub attention: Attention,
    pub block: Mlp,
}

impl Head for MtpStreams {
    fn first_module(&self) -> Option<String> {
        Some(FIRST_MODULE.into())
    }

    fn record(&self, net: &mut Net<'_>, model: &Trace) -> Recorded {
        let Self { streams, attention, block } = self;
        let Streams { count, width, eps, .. } = *streams;
        let embedding = model.embedding.as_ref().ok_or_else(|| lacks("embedding"))?;
        let embedding_norm = net.norm("mtp.pre_fc_norm_embedding", width, eps)?;
        let (bare_norm, gains) =
            (net.bare_norm(width, eps), net.vector("mtp.pre_fc_norm_hidden.weight", count * width)?);
        let of_embedding = net.layer("mtp.fc_embedding", [width; 2], false)?;
        let of_stream = net.layer(FIRST_MODULE, [width; 2], false)?;
        let last_reader = streams.reader(net, "mtp.hyper_connection_mixer", false)?;
        net.enter("mtp.layers.0.");
        let reader = streams.reader(net, "attn_hyper_connection", true)?;
        let inputs = |net: &mut Net<'_>, embeddings: Value, states: Value| {
            let states = net.plan.rms_norm(states, bare_norm);
            let states = net.plan.multiply(states, gains);
            let each = Vec::from_iter((0..count).map(|at| net.plan.slice(states, 1, at * width..(at + 1) * width)));
            let embeddings = net.plan.rms_norm(embeddings, embedding_norm);
            let [embeddings] = net.plan.project(embeddings, [of_embedding]);
            let projected = Vec::from_iter(each.into_iter().map(|stream| {
                let [stream] = net.plan.project(stream, [of_stream]);
                net.plan.add(embeddings, stream)
            }));
            let x = net.plan.join_all(&projected);
            reader.read(net, x)
        };

        let of_model = net.plan.tap(model.last_streams.ok_or_else(|| lacks("residual streams"))?);
        let of_model = net.plan.copy(of_model);
        let step = follow_model(net, embedding, attention, of_model, inputs)?;
        let h = gated_attention(net, attention, &step)?;
        let x = step.residual.add(net, h);
        let x = streams.through(net, "mlp_hyper_connection", x, |net, h| block.forward(net, h))?;
        net.plan.pass_on(x, step.states);
        let (_, x) = last_reader.read(net, step.states);
        Ok(model.unembedding.as_ref().ok_or_else(|| lacks("head"))?.apply(net, x))
    }
}

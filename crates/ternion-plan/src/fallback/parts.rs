//! The fused ops that come apart into others, so that a back end without them keeps its tuned kernels for those.

use crate::{Attention, BasicOp, FusedOp, Graph, LatentAppend, LatentAttention, Op};

/// The ops that do the work of `op`, if it [has parts](Op::has_parts), with their temporaries declared in `graph`.
pub fn parts(graph: &mut Graph, op: &FusedOp) -> Option<Vec<Op>> {
    if let FusedOp::LatentAppend(append) = *op {
        Some(of_latent_append(graph, append))
    } else if let FusedOp::LatentAttention(attention) = *op {
        Some(of_latent_attention(graph, attention))
    } else {
        None
    }
}

fn of_latent_append(graph: &mut Graph, append: LatentAppend) -> Vec<Op> {
    let LatentAppend { latent, norm, rotary, rotations, store, batch } = append;
    let [turned, normed, x] = [rotary.width, latent.width, store.head_dim].map(|width| graph.scratch(latent, width));
    let ops = [
        BasicOp::Rope { x: rotary, rotations, head_dim: rotary.width, out: turned },
        BasicOp::RmsNorm { x: latent, norm, out: normed },
        BasicOp::Join { a: turned, b: normed, heads: 1, out: x },
        BasicOp::Append { x, store, batch },
    ];
    ops.map(Op::Basic).into()
}

/// The rotary keys are summed with the latents, and then dropped.
fn of_latent_attention(graph: &mut Graph, it: LatentAttention) -> Vec<Op> {
    let LatentAttention { absorbed, rotary, rotations, store, batch, scale, out } = it;
    let heads = it.heads();
    let [turned, q, sums] =
        [rotations.width, store.head_dim, store.head_dim].map(|each| graph.scratch(out, heads * each));
    vec![
        BasicOp::Rope { x: rotary, rotations, head_dim: rotations.width, out: turned }.into(),
        BasicOp::Join { a: turned, b: absorbed, heads, out: q }.into(),
        FusedOp::Attention { attention: Attention::causal(q, it.cache(), batch, scale, sums), incoming: None }.into(),
        BasicOp::Slice { x: sums, heads, start: rotations.width, out }.into(),
    ]
}

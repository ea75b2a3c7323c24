//! The small heads that choose which groups of positions sparse attention sees.

use ternion_plan::{Projection, Selection, Value};

use super::{Net, Recorded};

#[derive(Clone, Copy, Debug)]
pub struct Indexer {
    /// Query heads. They share one key.
    pub heads: usize,
    pub head_dim: usize,
    /// The positions in a group, whose keys are averaged.
    pub group: usize,
    /// The groups that a token keeps.
    pub kept: usize,
    /// That of its norms.
    pub eps: f32,
    /// Whether the queries and the key have one projection.
    pub is_joined: bool,
}

impl Indexer {
    /// The rotations of each token, and those of the first token of a group that it would end.
    pub fn rotations(&self, net: &mut Net<'_>, own: Value) -> [Value; 2] {
        [own, self.over_group(net, own, |tap| f32::from(tap == 0))]
    }

    /// To the queries, and to the key.
    pub fn projections(&self, net: &Net<'_>, block: &str, x: Value) -> Recorded<[Projection; 2]> {
        let widths = [self.heads * self.head_dim, self.head_dim];
        if self.is_joined {
            return net.load_split(&format!("{block}.index_qk_proj"), x, (1, widths), false);
        }
        let load = |module, width| net.load(&format!("{block}.{module}"), x, width, false);
        Ok([load("q_proj", widths[0])?, load("k_proj", widths[1])?])
    }

    /// Every token caches the key of the group that it would end, so that a group's key lies at its last position.
    pub fn select(
        &self,
        net: &mut Net<'_>,
        block: &str,
        [q, k]: [Value; 2],
        rotations: [Value; 2],
    ) -> Recorded<Selection> {
        let k = self.over_group(net, k, |_| (self.group as f32).recip());
        let mut prepare = |module, x, rotations| {
            let norm = net.norm(&format!("{block}.{module}"), self.head_dim, self.eps)?;
            let x = net.plan.rms_norm(x, norm);
            Recorded::Ok(net.plan.rotate(x, self.head_dim, rotations))
        };
        let [q, k] = [prepare("q_layernorm", q, rotations[0])?, prepare("k_layernorm", k, rotations[1])?];
        Ok(net.plan.select(q, k, [self.kept, self.group]))
    }

    /// The sum of the last group's worth of rows, each times its `weight`, from the oldest.
    fn over_group(&self, net: &mut Net<'_>, x: Value, weight: impl Fn(usize) -> f32) -> Value {
        let weights = Vec::from_iter((0..self.group).map(weight)).repeat(x.width);
        if self.group == 1 { x } else { net.plan.convolve(x, &weights, None, false) }
    }
}

//! What a config means, as the plan that it records shows it.

use ternion_models::{ModelConfig, RandomFormat, RandomWeights, record};
use ternion_plan::{Activation, BasicOp, Epilogue, FusedOp, Op, Plan, Role, Scan, Value};

/// Where layers differ, these are the last one's. What a model lacks is zero or `None`.
#[derive(Default)]
pub struct Recorded {
    /// The vocabulary, the hidden size, the width of a dense layer's feed-forward block, and the layers.
    pub sizes: [usize; 4],
    /// The query heads, the key heads, and the width of each.
    pub heads: [usize; 3],
    /// The experts, those for a token, their width, and that of the shared one.
    pub experts: [usize; 4],
    /// A letter for each layer: full attention, a window or a recurrence, as a capital if it has experts.
    pub layers: String,
    pub scan: Option<Scan>,
    /// RoPE's frequencies and magnitude.
    pub rope: Option<(Vec<f32>, f32)>,
    pub eps: f32,
    pub activation: Option<Activation>,
    /// Whether the queries have a bias, and whether the feed-forward block has.
    pub biases: [bool; 2],
    pub parameters: usize,
}

impl Recorded {
    pub fn of(config: &ModelConfig) -> Self {
        let plan = record(config, &RandomWeights::new(RandomFormat::Bf16, RandomFormat::Bf16)).unwrap();
        let mut found = Self::default();
        let mut shared_width = 0;
        let ops = plan.stages[..2].concat();
        for (index, op) in ops.iter().enumerate() {
            if let Op::Basic(BasicOp::Embed { table, .. }) = op {
                found.sizes[..2].copy_from_slice(&[table.rows, table.cols]);
            } else if let Op::Basic(BasicOp::Rotations { frequencies, magnitude, .. }) = op {
                found.rope = Some((constant(&plan, *frequencies), *magnitude));
            } else if let Op::Basic(BasicOp::RmsNorm { norm, .. }) = op {
                found.eps = norm.eps;
            } else if let (Op::Fused(FusedOp::RopeAppend { .. }), Op::Fused(FusedOp::Linear(qkv))) =
                (op, &ops[index - 1])
            {
                found.biases[0] = qkv.segments[0].bias.is_some();
            } else if let Op::Fused(FusedOp::Attention { attention, .. }) = op {
                let cache = attention.cache;
                found.heads = [attention.q.width / cache.keys.head_dim, cache.heads, cache.keys.head_dim];
                found.layers.push(if attention.window.is_some() { 'w' } else { 'a' });
            } else if let Op::Fused(FusedOp::LatentAttention(attention)) = op {
                found.heads = [attention.heads(), 1, attention.store.head_dim];
                found.layers.push('a');
            } else if let Op::Fused(FusedOp::Scan(scan)) = op {
                found.scan = Some(*scan);
                found.layers.push('r');
            } else if let (Op::Fused(FusedOp::Gate { activation, gate, up, .. }), Op::Fused(FusedOp::Linear(linear))) =
                (op, &ops[index - 1])
                && linear.epilogue == Epilogue::Store(vec![*gate, *up])
            {
                found.activation = Some(*activation);
                found.biases[1] = linear.segments[0].bias.is_some();
                let is_shared = matches!(ops[index + 2], Op::Fused(FusedOp::Moe(_)));
                *(if is_shared { &mut shared_width } else { &mut found.sizes[2] }) = gate.width;
            } else if let Op::Fused(FusedOp::Moe(moe)) = op {
                found.experts = [moe.up.weight.experts, moe.routing.chosen.width, moe.up.weight.rows, shared_width];
                let letter = found.layers.pop().unwrap();
                found.layers.push(letter.to_ascii_uppercase());
            }
        }
        found.sizes[3] = found.layers.len();
        let matrices = plan.graph.matrices().iter().map(|matrix| matrix.experts * matrix.rows * matrix.cols);
        let vectors = plan.graph.values().iter().filter(|(_, role)| matches!(role, Role::Constant(_)));
        let frequencies = found.rope.as_ref().map_or(0, |(frequencies, _)| frequencies.len());
        found.parameters = matrices.chain(vectors.map(|(value, _)| value.width)).sum::<usize>() - frequencies;
        found
    }
}

/// The frequencies and magnitude of RoPE with no scaling, over heads of `width`.
pub fn plain_rope(theta: f64, width: usize) -> Option<(Vec<f32>, f32)> {
    Some(((0..width / 2).map(|pair| theta.powf(-2.0 * pair as f64 / width as f64) as f32).collect(), 1.0))
}

fn constant(plan: &Plan, value: Value) -> Vec<f32> {
    let Role::Constant(numbers) = &plan.graph.values()[value.id].1 else { panic!("{value:?} is no constant") };
    numbers.clone()
}

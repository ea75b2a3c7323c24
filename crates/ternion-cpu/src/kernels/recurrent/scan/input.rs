//! A scan's prologue: each token's gates, and its queries and keys as the rule takes them.

use bytemuck::{Pod, Zeroable, cast, cast_slice_mut};
use ternion_plan::{Result, Rule, Scan, ScanShape};

use crate::disjoint::Disjoint;
use crate::frame::Frame;
use crate::kernels::row::{mean_product, row};
use crate::pool::{Pool, row_tasks};
use crate::simd::{LANES, Simd, VectorMath, vectorized};
use crate::workspace::Workspace;

/// Keeps a decay from being subnormal. What it leaves of a state is far below the rounding of what is added.
const LEAST_LOG_DECAY: f32 = -60.0;

/// A vector in memory, with no demand on its alignment.
pub type Lanes = [f32; LANES];

/// What one token does to one head.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Gates {
    pub decay: f32,
    /// Multiplies the update.
    pub gain: f32,
}

/// Indexed by head and then by token, so that a task reads it in sequence.
pub struct Input<'a> {
    /// A query and then a key, each padded with zeros to `vectors` vectors.
    pairs: &'a [Lanes],
    gates: &'a [Gates],
    vectors: usize,
    tokens: usize,
}

impl<'a> Input<'a> {
    pub fn prepare<S: Simd>(
        s: S,
        pool: &mut Pool,
        workspace: &'a mut Workspace,
        frame: &Frame<'_>,
        scan: &Scan,
    ) -> Result<Self> {
        let (ScanShape { heads, key_heads, key_dim, .. }, tokens) = (scan.shape, frame.rows(scan.x));
        let x = frame.read::<f32>(scan.x)?;
        let steps = frame.read::<f32>(scan.steps)?;
        let step_bias = frame.read::<f32>(scan.step_bias)?;
        let rates = frame.read::<f32>(scan.rates)?;
        let betas = match scan.rule {
            Rule::Selective { .. } => &[],
            Rule::GatedDelta { beta } => frame.read::<f32>(beta)?,
        };
        let gates_of = |token: usize, head: usize| {
            let step = softplus(steps[token * heads + head] + step_bias[head]);
            match scan.rule {
                Rule::Selective { step_limits: [least, most], .. } => {
                    // `max` and `min` would drop a NaN, and `clamp` would panic at bad limits.
                    let step = if step.is_nan() { step } else { step.max(least).min(most) };
                    Gates::new(step * rates[head], step)
                }
                Rule::GatedDelta { .. } => Gates::new(step * rates[head], sigmoid(betas[token * heads + head])),
            }
        };

        let (vectors, (tasks, tokens_of)) = (key_dim.div_ceil(LANES), row_tasks(tokens, scan.x.width));
        let [pairs, gates] = workspace.slices([key_heads * tokens * 2 * vectors * LANES, heads * tokens * 2])?;
        let (pairs, gates): (&mut [Lanes], &mut [Gates]) = (cast_slice_mut(pairs), cast_slice_mut(gates));
        let pairs_out = Disjoint::new(pairs);
        let gates_out = Disjoint::new(gates);
        pool.run(tasks, |task| {
            for token in tokens_of(task) {
                for head in 0..key_heads {
                    // SAFETY: each token belongs to one task.
                    let pair = unsafe { pairs_out.part((head * tokens + token) * 2 * vectors, 2 * vectors) };
                    fill_pair(s, scan, row(x, scan.x.width, token), head, pair);
                }
                for head in 0..heads {
                    // SAFETY: as above.
                    unsafe { gates_out.part(head * tokens + token, 1)[0] = gates_of(token, head) };
                }
            }
        });
        Ok(Self { pairs, gates, vectors, tokens })
    }

    #[inline(always)]
    pub fn gates(&self, token: usize, head: usize) -> Gates {
        self.gates[head * self.tokens + token]
    }

    #[inline(always)]
    pub fn query_and_key(&self, token: usize, key_head: usize) -> [&'a [Lanes]; 2] {
        let first = 2 * (key_head * self.tokens + token);
        [row(self.pairs, self.vectors, first), row(self.pairs, self.vectors, first + 1)]
    }
}

impl Gates {
    fn new(log_decay: f32, gain: f32) -> Self {
        Self { decay: log_decay.clamp(LEAST_LOG_DECAY, f32::INFINITY).exp(), gain }
    }
}

/// Takes one head's query and key from a token's row.
fn fill_pair<S: Simd>(s: S, scan: &Scan, x: &[f32], head: usize, pair: &mut [Lanes]) {
    let (key_dim, [queries, keys, _]) = (scan.shape.key_dim, scan.starts());
    let (query, key) = pair.split_at_mut(pair.len() / 2);
    vectorized!(s, {
        for (start, length, out) in [(queries, (key_dim as f32).sqrt().recip(), query), (keys, 1.0, key)] {
            let x = row(&x[start..], key_dim, head);
            let factor = match scan.rule {
                Rule::Selective { .. } => 1.0,
                Rule::GatedDelta { .. } => length / (mean_product(s, x, x) * key_dim as f32 + Scan::KEY_EPS).sqrt(),
            };
            for (x, out) in x.chunks(LANES).zip(out) {
                *out = cast(s.load(x) * s.splat(factor));
            }
        }
    })
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

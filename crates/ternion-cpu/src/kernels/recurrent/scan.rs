//! The selective scan and the gated delta rule.
//!
//! The rows of a head's state never meet. So a task takes a *band* of 16 rows through all of one sequence's tokens,
//! and the band stays in the first-level cache meanwhile. What all bands of a head share is worked out beforehand.

use bytemuck::{Pod, Zeroable, cast, cast_slice, cast_slice_mut};
use ternion_plan::{Result, Rule, Scan, ScanShape};

use super::States;
use crate::disjoint::Disjoint;
use crate::kernels::Context;
use crate::kernels::row::{mean_product, row};
use crate::pool::row_tasks;
use crate::simd::{LANES, Simd, VectorMath, prefetch, prefetch_early, vectorized};

/// Added to each element as it decays, at no cost. One that nothing refreshes would otherwise become subnormal, which
/// slows some processors a hundredfold.
const FLOOR: f32 = 1e-24;
/// Keeps the decay itself normal. What it leaves of a state is far below the rounding of what is added.
const LEAST_LOG_DECAY: f32 = -60.0;
/// As many rows as [`Simd::sums`] adds up.
const ROWS_AT_ONCE: usize = 4;
/// How many tokens ahead the values and outputs are prefetched, since they are a whole row apart.
const PREFETCH_TOKENS: usize = 4;

type Lanes = [f32; LANES];

/// What one token does to one head.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Gates {
    decay: f32,
    /// Multiplies the update.
    gain: f32,
}

pub fn scan<S: Simd>(cx: Context<'_, S>, scan: &Scan) -> Result<()> {
    let Context { simd: s, pool, workspace, ledger, frame, .. } = cx;
    let (ScanShape { heads, key_heads, key_dim, value_dim }, tokens) = (scan.shape, frame.rows(scan.x));
    let states = States::open(frame, ledger, scan.state, tokens, heads * value_dim * key_dim)?;
    let (Rule::Selective { skip: of_rule, .. } | Rule::GatedDelta { beta: of_rule }) = scan.rule;
    let [x, steps, step_bias, rates, of_rule] =
        [scan.x, scan.steps, scan.step_bias, scan.rates, of_rule].map(|value| frame.read::<f32>(value));
    let inputs = Inputs { scan, x: x?, steps: steps?, step_bias: step_bias?, rates: rates?, of_rule: of_rule? };

    // Both are indexed by head and then by token. A token has its query and its key, each padded to whole vectors.
    let dim = key_dim.next_multiple_of(LANES);
    let [keys, gates] = workspace.slices([key_heads * tokens * 2 * dim, heads * tokens * 2])?;
    let gates: &mut [Gates] = cast_slice_mut(gates);
    let (keys_out, gates_out, (tasks, tokens_of)) =
        (Disjoint::new(keys), Disjoint::new(gates), row_tasks(tokens, scan.x.width));
    pool.run(tasks, |task| {
        for token in tokens_of(task) {
            for head in 0..key_heads {
                // SAFETY: each token belongs to one task.
                inputs.query_and_key(s, token, head, unsafe {
                    keys_out.part((head * tokens + token) * 2 * dim, 2 * dim)
                });
            }
            for head in 0..heads {
                // SAFETY: as above.
                unsafe { gates_out.part(head * tokens + token, 1)[0] = inputs.gates(token, head) };
            }
        }
    });

    let (out, bands) = (Disjoint::new(frame.write::<f32>(scan.out)?), value_dim.div_ceil(LANES));
    pool.run_with_scratch(states.sequences() * heads * bands, [LANES * dim], |task, [staging]| {
        let (sequence, head, first_row) = (task / bands / heads, task / bands % heads, task % bands * LANES);
        let (column, rows) = (head * value_dim + first_row, LANES.min(value_dim - first_row));
        let keys: &[Lanes] = cast_slice(row(keys, tokens * 2 * dim, head / (heads / key_heads)));
        let (gates, values, skip) = (row(gates, tokens, head), scan.starts()[2] + column, inputs.skip(head));
        // SAFETY: each band of each sequence is one task.
        let state = unsafe { states.resume(sequence, column * key_dim, rows * key_dim) };
        with_whole_vectors(state, key_dim, staging, |band| {
            let (tokens, out) = (states.tokens(sequence), &out);
            vectorized!(s, {
                for token in tokens {
                    let v = &row(inputs.x, scan.x.width, token)[values..][..rows];
                    // SAFETY: the token is of this sequence alone, and the columns of this band.
                    let out = unsafe { out.part(token * scan.out.width + column, rows) };
                    prefetch(v.as_ptr().wrapping_add(PREFETCH_TOKENS * scan.x.width));
                    prefetch(out.as_ptr().wrapping_add(PREFETCH_TOKENS * scan.out.width));
                    let (query, key) = row(keys, 2 * dim / LANES, token).split_at(dim / LANES);
                    let (Gates { decay, gain }, v) = (gates[token], s.load(v));
                    let (news, skipped) = match skip {
                        Some(skip) => (v, v * s.splat(skip)),
                        None => (v - s.splat(decay) * recall(s, band, key), s.zero()),
                    };
                    s.store(advance(s, band, decay, cast(news * s.splat(gain)), [query, key]) + skipped, out);
                }
            });
        });
    })
}

/// A scan's inputs.
#[derive(Clone, Copy)]
struct Inputs<'a> {
    scan: &'a Scan,
    x: &'a [f32],
    steps: &'a [f32],
    step_bias: &'a [f32],
    rates: &'a [f32],
    /// The rule's `skip` or `beta`.
    of_rule: &'a [f32],
}

impl Inputs<'_> {
    /// Fills the two halves of `out`, with zeros after each vector.
    fn query_and_key<S: Simd>(&self, s: S, token: usize, head: usize, out: &mut [f32]) {
        let (key_dim, [queries, keys, _]) = (self.scan.shape.key_dim, self.scan.starts());
        let halves =
            [(queries, (key_dim as f32).sqrt().recip()), (keys, 1.0)].into_iter().zip(out.chunks_mut(out.len() / 2));
        vectorized!(s, {
            for ((start, length), out) in halves {
                let x = row(&row(self.x, self.scan.x.width, token)[start..], key_dim, head);
                let factor = match self.scan.rule {
                    Rule::Selective { .. } => 1.0,
                    Rule::GatedDelta { .. } => length / (mean_product(s, x, x) * key_dim as f32 + Scan::KEY_EPS).sqrt(),
                };
                for (x, out) in x.chunks(LANES).zip(out.chunks_mut(LANES)) {
                    s.store(s.load(x) * s.splat(factor), out);
                }
            }
        })
    }

    fn gates(&self, token: usize, head: usize) -> Gates {
        let at = token * self.scan.shape.heads + head;
        let step = softplus(self.steps[at] + self.step_bias[head]);
        let (step, gain) = match self.scan.rule {
            Rule::Selective { step_limits: [least, most], .. } => {
                // Unlike `max` and `min`, this keeps a NaN. Unlike `clamp`, it takes any limits.
                let step = if step.is_nan() { step } else { step.max(least).min(most) };
                (step, step)
            }
            Rule::GatedDelta { .. } => (step, (1.0 + (-self.of_rule[at]).exp()).recip()),
        };
        Gates { decay: (step * self.rates[head]).clamp(LEAST_LOG_DECAY, f32::INFINITY).exp(), gain }
    }

    /// `None` under the delta rule.
    fn skip(&self, head: usize) -> Option<f32> {
        match self.scan.rule {
            Rule::Selective { .. } => Some(self.of_rule[head]),
            Rule::GatedDelta { .. } => None,
        }
    }
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// Lends `state` as a band of 16 rows of whole vectors: in place if it is one, and otherwise padded in `staging`.
fn with_whole_vectors(state: &mut [f32], key_dim: usize, staging: &mut [f32], work: impl FnOnce(&mut [Lanes])) {
    let (dim, ragged) = (staging.len() / LANES, state.len() != staging.len());
    if ragged {
        staging.fill(0.0);
        state.chunks(key_dim).zip(staging.chunks_mut(dim)).for_each(|(row, to)| to[..key_dim].copy_from_slice(row));
    }
    work(cast_slice_mut(if ragged { staging } else { state }));
    if ragged {
        state
            .chunks_mut(key_dim)
            .zip(staging.chunks(dim))
            .for_each(|(row, from)| row.copy_from_slice(&from[..key_dim]));
    }
}

/// The product of each row of the band with `key`.
#[inline(always)]
fn recall<S: Simd>(s: S, band: &[Lanes], key: &[Lanes]) -> S::Floats {
    let mut products = [[0.0; ROWS_AT_ONCE]; LANES / ROWS_AT_ONCE];
    for (index, products) in products.iter_mut().enumerate() {
        let (mut rows, mut sums) = ([key; ROWS_AT_ONCE], [s.zero(); ROWS_AT_ONCE]);
        for r in 0..ROWS_AT_ONCE {
            rows[r] = row(band, key.len(), index * ROWS_AT_ONCE + r);
        }
        for at in 0..key.len() {
            for r in 0..ROWS_AT_ONCE {
                sums[r] = s.mul_add(cast(rows[r][at]), cast(key[at]), sums[r]);
            }
        }
        *products = s.sums(sums);
    }
    cast(products)
}

/// Decays each row of the band and adds its update times `key`. Returns the new rows' products with `query`.
#[inline(always)]
fn advance<S: Simd>(s: S, band: &mut [Lanes], decay: f32, updates: Lanes, [query, key]: [&[Lanes]; 2]) -> S::Floats {
    let (mut products, len) = ([[0.0; ROWS_AT_ONCE]; LANES / ROWS_AT_ONCE], key.len());
    let (query, mut rest) = (&query[..len], band);
    for (products, updates) in products.iter_mut().zip(updates.as_chunks::<ROWS_AT_ONCE>().0) {
        let (mut rows, mut sums): ([&mut [Lanes]; ROWS_AT_ONCE], _) = (Default::default(), [s.zero(); ROWS_AT_ONCE]);
        for row in &mut rows {
            (*row, rest) = rest.split_at_mut(len);
        }
        for at in 0..len {
            let (query, key) = (cast(query[at]), cast(key[at]));
            for r in 0..ROWS_AT_ONCE {
                // The next task's band. With one token, fetching the state is most of the work.
                prefetch_early(rows[r].as_ptr().wrapping_add(LANES * len + at));
                let decayed = s.mul_add(cast(rows[r][at]), s.splat(decay), s.splat(FLOOR));
                let updated = s.mul_add(s.splat(updates[r]), key, decayed);
                (rows[r][at], sums[r]) = (cast(updated), s.mul_add(updated, query, sums[r]));
            }
        }
        *products = s.sums(sums);
    }
    cast(products)
}

//! The selective scan and the gated delta rule.
//!
//! The rows of a head's state never meet. So a task takes a *band* of 16 rows through all of one sequence's tokens,
//! and the band stays in the first-level cache meanwhile. What the bands of a head share is its [`input`].

mod input;

use bytemuck::{cast, cast_slice_mut};
use ternion_plan::{Result, Rule, Scan, ScanShape};

use self::input::{Gates, Input, Lanes};
use super::States;
use crate::disjoint::Disjoint;
use crate::kernels::Context;
use crate::kernels::row::row;
use crate::simd::{LANES, Simd, VectorMath, prefetch, prefetch_early, vectorized};

/// Added to each element as it decays, at no cost. One that nothing refreshes would otherwise become subnormal, which
/// slows some processors a hundredfold.
const FLOOR: f32 = 1e-24;
/// As many rows as [`Simd::sums`] adds up.
const ROWS_AT_ONCE: usize = 4;
/// How many tokens ahead the values and outputs are prefetched, since they are a whole row apart.
const PREFETCH_TOKENS: usize = 4;

pub fn scan<S: Simd>(cx: Context<'_, S>, scan: &Scan) -> Result<()> {
    let Context { simd: s, pool, workspace, ledger, frame, .. } = cx;
    let (ScanShape { heads, key_dim, value_dim, .. }, [.., values]) = (scan.shape, scan.starts());
    let states = States::open(frame, ledger, scan.state, frame.rows(scan.x), heads * value_dim * key_dim)?;
    let input = &Input::prepare(s, pool, workspace, frame, scan)?;
    let skips = match scan.rule {
        Rule::Selective { skip, .. } => Some(frame.read::<f32>(skip)?),
        Rule::GatedDelta { .. } => None,
    };
    let x = frame.read::<f32>(scan.x)?;
    let out = Disjoint::new(frame.write::<f32>(scan.out)?);
    let bands = value_dim.div_ceil(LANES);
    let band_len = LANES * key_dim.next_multiple_of(LANES);
    let scan_band = |sequence: usize, band: usize, staging: &mut [f32]| {
        let head = band / bands;
        let first_row = band % bands * LANES;
        let column = head * value_dim + first_row;
        let rows = LANES.min(value_dim - first_row);
        let tokens = states.tokens(sequence);
        let key_head = scan.shape.key_head(head);
        // SAFETY: each band of a sequence and of those that continue it is one task.
        let state = unsafe { states.resume(sequence, column * key_dim, rows * key_dim) };
        with_whole_vectors(state, key_dim, staging, |band| {
            vectorized!(s, {
                for token in tokens {
                    let v = &row(x, scan.x.width, token)[values + column..][..rows];
                    // SAFETY: the token is of this sequence alone, and the columns of this band.
                    let out = unsafe { out.part(token * scan.out.width + column, rows) };
                    prefetch(v.as_ptr().wrapping_add(PREFETCH_TOKENS * scan.x.width));
                    prefetch(out.as_ptr().wrapping_add(PREFETCH_TOKENS * scan.out.width));
                    let (Gates { decay, gain }, v) = (input.gates(token, head), s.load(v));
                    let [query, key] = input.query_and_key(token, key_head);
                    let (update, skipped) = match skips {
                        Some(skips) => (v, v * s.splat(skips[head])),
                        None => (v - s.splat(decay) * recall(s, band, key), s.zero()),
                    };
                    s.store(advance(s, band, decay, cast(update * s.splat(gain)), [query, key]) + skipped, out);
                }
            });
        });
    };
    pool.run_with_scratch(states.sequences() * heads * bands, [band_len], |task, [staging]| {
        states.led_by(task / bands / heads).for_each(|sequence| scan_band(sequence, task % (heads * bands), staging));
    })
}

/// Lends `state` as a band of 16 rows of whole vectors: in place if it is one, and otherwise padded in `staging`.
fn with_whole_vectors(state: &mut [f32], key_dim: usize, staging: &mut [f32], work: impl FnOnce(&mut [Lanes])) {
    let dim = staging.len() / LANES;
    let ragged = state.len() != staging.len();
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
    let query = &query[..len];
    let mut rest = band;
    for (products, updates) in products.iter_mut().zip(updates.as_chunks::<ROWS_AT_ONCE>().0) {
        let (mut rows, mut sums): ([&mut [Lanes]; ROWS_AT_ONCE], _) = (Default::default(), [s.zero(); ROWS_AT_ONCE]);
        for row in &mut rows {
            (*row, rest) = rest.split_at_mut(len);
        }
        for at in 0..len {
            let query = cast(query[at]);
            let key = cast(key[at]);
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

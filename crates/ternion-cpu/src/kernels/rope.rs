//! Rotary position embeddings, and appending to the cache.

use half::f16;
use ternion_plan::{BLOCK_TOKENS, Batch, Cache, Error, Incoming, Norm, Result, Value};

use super::Context;
use super::paging::Paging;
use super::row::{Normalizer, row};
use crate::disjoint::Disjoint;
use crate::frame::Frame;
use crate::pool::{Pool, row_tasks};
use crate::simd::{LANES, Simd, VectorMath, store_lanes, vectorized};

pub fn rotations<S>(
    cx: Context<'_, S>,
    positions: Value,
    frequencies: Value,
    magnitude: f32,
    out: Value,
) -> Result<()> {
    /// A sine is worth about this many additions.
    const COST: usize = 32;
    let (positions, frequencies) = (cx.frame.read::<u32>(positions)?, cx.frame.read::<f32>(frequencies)?);
    cx.pool.for_rows(cx.frame.write::<f32>(out)?, out.width, COST * out.width, |token, out| {
        let (cosines, sines) = out.split_at_mut(frequencies.len());
        for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
            (*sin, *cos) = (positions[token] as f32 * frequency).sin_cos();
        }
        out.iter_mut().for_each(|x| *x *= magnitude);
    });
    Ok(())
}

pub fn rope<S: Simd>(cx: Context<'_, S>, x: Value, rotations: Value, head_dim: usize, out: Value) -> Result<()> {
    Heads::read(cx.frame, x, head_dim, None, Some(rotations))?.copy(cx.simd, cx.pool, cx.frame.write(out)?);
    Ok(())
}

pub fn append<S: Simd>(cx: Context<'_, S>, x: Value, store: Value, head_dim: usize, batch: Batch) -> Result<()> {
    let paging = Paging::read(cx.frame, batch, store)?;
    Heads::read(cx.frame, x, head_dim, None, None)?.append(cx.simd, cx.pool, paging, cx.frame.write(store)?)
}

pub fn rope_append<S: Simd>(
    mut cx: Context<'_, S>,
    q: Value,
    incoming: Incoming,
    cache: Cache,
    batch: Batch,
    out: Value,
) -> Result<()> {
    let paging = Paging::read(cx.frame, batch, cache.keys)?;
    receive(&mut cx, incoming, cache, paging)?;
    Heads::queries(cx.frame, q, cache.head_dim, Some(incoming))?.copy(cx.simd, cx.pool, cx.frame.write(out)?);
    Ok(())
}

/// Appends the step's keys and values, and returns the two halves of the cache.
pub fn receive<'a, S: Simd>(
    cx: &mut Context<'a, S>,
    incoming: Incoming,
    cache: Cache,
    paging: Paging<'_>,
) -> Result<[&'a [f16]; 2]> {
    let (keys, values) = (cx.frame.write(cache.keys)?, cx.frame.write(cache.values)?);
    let Incoming { k, v, norms, rotations } = incoming;
    Heads::read(cx.frame, k, cache.head_dim, norms.map(|[_, norm]| norm), rotations)?
        .append(cx.simd, cx.pool, paging, keys)?;
    Heads::read(cx.frame, v, cache.head_dim, None, None)?.append(cx.simd, cx.pool, paging, values)?;
    Ok([keys, values])
}

/// The heads of a step's tokens, which are normalized and rotated as they are read if they come with the means.
#[derive(Clone, Copy)]
pub struct Heads<'a> {
    x: &'a [f32],
    norm: Option<Normalizer<'a>>,
    rotations: &'a [f32],
    /// The elements at the start of each head that are rotated.
    rotated: usize,
    heads: usize,
    head_dim: usize,
}

impl<'a> Heads<'a> {
    fn read(
        frame: &Frame<'a>,
        x: Value,
        head_dim: usize,
        norm: Option<Norm>,
        rotations: Option<Value>,
    ) -> Result<Self> {
        let rotated = rotations.map_or(0, |rotations| rotations.width);
        if rotated > head_dim {
            return Err(Error::Invalid(format!("a head of {head_dim} elements cannot have {rotated} rotated")));
        }
        let norm = norm.map(|norm| Normalizer::read(frame, norm)).transpose()?;
        let rotations = rotations.map_or(Ok(&[][..]), |rotations| frame.read(rotations))?;
        Ok(Self { x: frame.read(x)?, norm, rotations, rotated, heads: x.width / head_dim, head_dim })
    }

    /// The queries, to be treated like the keys of `incoming`.
    pub fn queries(frame: &Frame<'a>, q: Value, head_dim: usize, incoming: Option<Incoming>) -> Result<Self> {
        let (norms, rotations) = incoming.map_or((None, None), |it| (it.norms, it.rotations));
        Self::read(frame, q, head_dim, norms.map(|[norm, _]| norm), rotations)
    }

    /// Writes one head to the start of `out`.
    #[inline(always)]
    pub fn get<S: Simd>(&self, s: S, token: usize, head: usize, out: &mut [f32]) {
        let (out, half) = (&mut out[..self.head_dim], self.rotated / 2);
        out.copy_from_slice(row(self.x, self.head_dim, token * self.heads + head));
        if let Some(norm) = self.norm {
            norm.apply(s, out);
        }
        let (cos, sin) = row(self.rotations, self.rotated, token).split_at(half);
        let (out_x, out_y) = out[..2 * half].split_at_mut(half);
        for at in (0..half).step_by(LANES) {
            let (x, y, cos, sin) = (s.load(&out_x[at..]), s.load(&out_y[at..]), s.load(&cos[at..]), s.load(&sin[at..]));
            s.store(x * cos - y * sin, &mut out_x[at..]);
            s.store(y * cos + x * sin, &mut out_y[at..]);
        }
    }

    fn copy<S: Simd>(self, s: S, pool: &mut Pool, out: &mut [f32]) {
        let width = self.heads * self.head_dim;
        pool.for_rows(out, width, width, |token, out| {
            vectorized!(s, {
                for (head, out) in out.chunks_mut(self.head_dim).enumerate() {
                    self.get(s, token, head, out);
                }
            });
        });
    }

    /// Tasks take heads and not tokens, because two tokens may name the same slot.
    fn append<S: Simd>(self, s: S, pool: &mut Pool, paging: Paging<'_>, store: &mut [f16]) -> Result<()> {
        let Self { heads, head_dim, .. } = self;
        let (store, (tasks, heads_of)) = (&Disjoint::new(store), row_tasks(heads, paging.tokens() * head_dim));
        pool.run_with_scratch(tasks, [head_dim], |task, [floats]| {
            vectorized!(s, {
                let (least, most) = (s.splat(f16::MIN.to_f32_const()), s.splat(f16::MAX.to_f32_const()));
                for token in 0..paging.tokens() {
                    let (block, slot) = paging.slot(token);
                    for head in heads_of(task) {
                        let start = ((block * heads + head) * BLOCK_TOKENS + slot) * head_dim;
                        // SAFETY: each head, in every block, belongs to one task.
                        let out = unsafe { store.part(start, head_dim) };
                        self.get(s, token, head, floats);
                        for (x, out) in floats.chunks(LANES).zip(out.chunks_mut(LANES)) {
                            store_lanes(s.narrow_f16(s.min(most, s.max(least, s.load(x)))), out);
                        }
                    }
                }
            });
        })
    }
}

//! Rotary position embeddings, and appending to the cache.

use half::f16;
use ternion_plan::{BLOCK_TOKENS, Batch, Cache, Incoming, Result, Value};

use super::Context;
use super::paging::Paging;
use super::row::row;
use crate::disjoint::Disjoint;
use crate::frame::Frame;
use crate::pool::{Pool, row_tasks};
use crate::simd::{LANES, Simd, VectorMath, store_lanes, vectorized};

pub fn rotations<S>(cx: Context<'_, S>, positions: Value, frequencies: Value, out: Value) -> Result<()> {
    /// A sine is worth about this many additions.
    const COST: usize = 32;
    let (positions, frequencies) = (cx.frame.read::<u32>(positions)?, cx.frame.read::<f32>(frequencies)?);
    cx.pool.for_rows(cx.frame.write::<f32>(out)?, out.width, COST * out.width, |token, out| {
        let (cosines, sines) = out.split_at_mut(frequencies.len());
        for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
            (*sin, *cos) = (positions[token] as f32 * frequency).sin_cos();
        }
    });
    Ok(())
}

pub fn rope<S: Simd>(cx: Context<'_, S>, x: Value, rotations: Value, out: Value) -> Result<()> {
    Heads::read(cx.frame, x, rotations.width, Some(rotations))?.copy(cx.simd, cx.pool, cx.frame.write(out)?);
    Ok(())
}

pub fn append<S: Simd>(cx: Context<'_, S>, x: Value, store: Value, head_dim: usize, batch: Batch) -> Result<()> {
    let paging = Paging::read(cx.frame, batch, store)?;
    Heads::read(cx.frame, x, head_dim, None)?.append(cx.simd, cx.pool, paging, cx.frame.write(store)?)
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
    Heads::read(cx.frame, q, cache.head_dim, incoming.rotations)?.copy(cx.simd, cx.pool, cx.frame.write(out)?);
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
    Heads::read(cx.frame, incoming.k, cache.head_dim, incoming.rotations)?.append(cx.simd, cx.pool, paging, keys)?;
    Heads::read(cx.frame, incoming.v, cache.head_dim, None)?.append(cx.simd, cx.pool, paging, values)?;
    Ok([keys, values])
}

/// The heads of a step's tokens, which are rotated as they are read if they come with rotations.
#[derive(Clone, Copy)]
pub struct Heads<'a> {
    x: &'a [f32],
    rotations: Option<&'a [f32]>,
    heads: usize,
    head_dim: usize,
}

impl<'a> Heads<'a> {
    pub fn read(frame: &Frame<'a>, x: Value, head_dim: usize, rotations: Option<Value>) -> Result<Self> {
        let rotations = rotations.map(|rotations| frame.read(rotations)).transpose()?;
        Ok(Self { x: frame.read(x)?, rotations, heads: x.width / head_dim, head_dim })
    }

    /// Writes one head to the start of `out`.
    #[inline(always)]
    pub fn get<S: Simd>(&self, s: S, token: usize, head: usize, out: &mut [f32]) {
        let (x, out) = (row(self.x, self.head_dim, token * self.heads + head), &mut out[..self.head_dim]);
        let Some(rotations) = self.rotations else { return out.copy_from_slice(x) };
        let half = self.head_dim / 2;
        let ((x, y), (cos, sin)) = (x.split_at(half), row(rotations, self.head_dim, token).split_at(half));
        let (out_x, out_y) = out.split_at_mut(half);
        for at in (0..half).step_by(LANES) {
            let (x, y, cos, sin) = (s.load(&x[at..]), s.load(&y[at..]), s.load(&cos[at..]), s.load(&sin[at..]));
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

//! Rotary position embeddings, and appending to the cache.

use ternion_plan::{BLOCK_TOKENS, Batch, Cache, Error, NewKv, Norm, Result, Store, Value};

use super::Context;
use super::cache::{StoreReader, StoreWriter, first_slot};
use super::paging::Paging;
use super::row::{Normalizer, row};
use crate::frame::Frame;
use crate::pool::{Pool, row_tasks};
use crate::simd::{LANES, Simd, VectorMath, vectorized};

pub fn rotations<S>(
    cx: Context<'_, S>,
    positions: Value,
    frequencies: Value,
    magnitude: f32,
    out: Value,
) -> Result<()> {
    /// A sine is worth about this many additions.
    const COST: usize = 32;
    let axes = positions.width;
    let pairs = out.width / 2;
    let positions = cx.frame.read::<u32>(positions)?;
    let frequencies = cx.frame.read::<f32>(frequencies)?;
    cx.pool.for_rows(cx.frame.write::<f32>(out)?, out.width, COST * out.width, |token, out| {
        let (cosines, sines) = out.split_at_mut(pairs);
        for (pair, (cos, sin)) in cosines.iter_mut().zip(sines).enumerate() {
            let on_axis = |axis| positions[token * axes + axis] as f32 * frequencies[axis * pairs + pair];
            (*sin, *cos) = (0..axes).map(on_axis).sum::<f32>().sin_cos();
        }
        out.iter_mut().for_each(|x| *x *= magnitude);
    });
    Ok(())
}

pub fn position_scales<S>(
    cx: Context<'_, S>,
    positions: Value,
    (growth, period, is_smooth): (f32, usize, bool),
    out: Value,
) -> Result<()> {
    for (scale, &position) in cx.frame.write::<f32>(out)?.iter_mut().zip(cx.frame.read::<u32>(positions)?) {
        let beyond_one = match is_smooth {
            true => (position as usize + 1).saturating_sub(period) as f32 / period as f32,
            false => (position as usize / period.max(1)) as f32,
        };
        *scale = 1.0 + growth * beyond_one.ln_1p();
    }
    Ok(())
}

pub fn rope<S: Simd>(cx: Context<'_, S>, x: Value, rotations: Value, head_dim: usize, out: Value) -> Result<()> {
    Heads::read(cx.frame, x, head_dim, None, Some(rotations))?.copy(cx.simd, cx.pool, cx.frame.write(out)?);
    Ok(())
}

pub fn append<S: Simd>(cx: Context<'_, S>, x: Value, store: Store, batch: Batch) -> Result<()> {
    let paging = Paging::read(cx.frame, batch, store)?;
    let mut writer = StoreWriter::open(cx.frame, store)?;
    Heads::read(cx.frame, x, store.head_dim, None, None)?.append(cx.simd, cx.pool, paging, &mut writer)
}

pub fn rope_append<S: Simd>(
    mut cx: Context<'_, S>,
    q: Value,
    incoming: NewKv,
    cache: Cache,
    batch: Batch,
    out: Value,
) -> Result<()> {
    let paging = Paging::read(cx.frame, batch, cache.keys)?;
    receive(&mut cx, incoming, cache, paging)?;
    Heads::queries(cx.frame, q, cache.keys.head_dim, Some(incoming))?.copy(cx.simd, cx.pool, cx.frame.write(out)?);
    Ok(())
}

/// Appends the step's keys and values, and returns the two halves of the cache.
pub fn receive<'a, S: Simd>(
    cx: &mut Context<'a, S>,
    incoming: NewKv,
    cache: Cache,
    paging: Paging<'_>,
) -> Result<[StoreReader<'a>; 2]> {
    let mut keys = StoreWriter::open(cx.frame, cache.keys)?;
    let mut values = StoreWriter::open(cx.frame, cache.values)?;
    let NewKv { k, v, norms, value_norm, rotations } = incoming;
    Heads::read(cx.frame, k, cache.keys.head_dim, norms.map(|[_, norm]| norm), rotations)?
        .append(cx.simd, cx.pool, paging, &mut keys)?;
    Heads::read(cx.frame, v, cache.values.head_dim, value_norm, None)?.append(cx.simd, cx.pool, paging, &mut values)?;
    Ok([keys.into_reader(), values.into_reader()])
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
    pub fn queries(frame: &Frame<'a>, q: Value, head_dim: usize, incoming: Option<NewKv>) -> Result<Self> {
        let (norms, rotations) = incoming.map_or((None, None), |it| (it.norms, it.rotations));
        Self::read(frame, q, head_dim, norms.map(|[norm, _]| norm), rotations)
    }

    /// Writes one head to the start of `out`.
    #[inline(always)]
    pub fn get<S: Simd>(&self, s: S, token: usize, head: usize, out: &mut [f32]) {
        let out = &mut out[..self.head_dim];
        let half = self.rotated / 2;
        out.copy_from_slice(row(self.x, self.head_dim, token * self.heads + head));
        if let Some(norm) = self.norm {
            norm.apply(s, out);
        }
        let (cos, sin) = row(self.rotations, self.rotated, token).split_at(half);
        let (out_x, out_y) = out[..2 * half].split_at_mut(half);
        for at in (0..half).step_by(LANES) {
            let x = s.load(&out_x[at..]);
            let y = s.load(&out_y[at..]);
            let cos = s.load(&cos[at..]);
            let sin = s.load(&sin[at..]);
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
    fn append<S: Simd>(self, s: S, pool: &mut Pool, paging: Paging<'_>, store: &mut StoreWriter<'_>) -> Result<()> {
        let Self { heads, head_dim, .. } = self;
        let slots = &store.shared();
        let (tasks, heads_of) = row_tasks(heads, paging.tokens() * head_dim);
        pool.run_with_scratch(tasks, [head_dim], |task, [floats]| {
            vectorized!(s, {
                for token in 0..paging.tokens() {
                    let position = paging.position(token);
                    let block = paging.table(token)[position / BLOCK_TOKENS];
                    for head in heads_of(task) {
                        self.get(s, token, head, floats);
                        // SAFETY: each head, in every block, belongs to one task.
                        unsafe { slots.write(s, first_slot(block, head, heads) + position % BLOCK_TOKENS, floats) };
                    }
                }
            });
        })
    }
}

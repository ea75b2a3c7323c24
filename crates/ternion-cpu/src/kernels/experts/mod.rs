//! Mixtures of experts. The fused op and its fallback run the same arithmetic, and so give the same bits.

mod routing;

use ternion_plan::{Activation, Moe, Result, RowClass, Segment, Value, Weight};

pub use routing::{keep_groups, route};

use super::Context;
use super::activation::activate;
use super::linear::{self, Factor, InputRows, Merge, Outputs, Picks};
use super::lookup::check_indices;
use super::row::{Normalizer, Numbers, row};
use crate::pool::Pool;
use crate::simd::{LANES, Simd, VectorMath, vectorized};

/// One pass reads the gate and the up projection, so their layouts must be the same.
pub fn name<S: Simd>(s: S, moe: &Moe, class: RowClass) -> Option<String> {
    let are_alike = moe.gate.is_none_or(|gate| gate.weight.layout == moe.up.weight.layout);
    linear::name(s, moe.down.weight, false, class).filter(|_| are_alike)?;
    Some(format!("moe_{}", linear::name(s, moe.up.weight, false, class)?))
}

pub fn indexed_matmul<S: Simd>(cx: Context<'_, S>, x: Value, weight: Weight, chosen: Value, out: Value) -> Result<()> {
    let stack = Factor::read(&cx, Segment { weight, bias: None })?;
    let picks = Picks::sort(cx.ledger, cx.frame.read(chosen)?, weight.experts)?;
    let source = InputRows::picked(Numbers::read(cx.frame, x)?, weight.cols, picks)?;
    let outputs = Outputs::of_experts(&[stack], Merge::Nothing, picks, cx.frame.write(out)?)?;
    linear::multiply(cx.simd, cx.pool, cx.workspace, source, &outputs)
}

pub fn add_bias<S>(cx: Context<'_, S>, x: Value, biases: Value, chosen: Value, out: Value) -> Result<()> {
    let width = x.width / chosen.width;
    let chosen = cx.frame.read::<u32>(chosen)?;
    check_indices("expert", chosen.iter().copied(), biases.width / width)?;
    let x = cx.frame.read::<f32>(x)?;
    let biases = cx.frame.read::<f32>(biases)?;
    cx.pool.for_rows(cx.frame.write::<f32>(out)?, width, width, |choice, out| {
        let terms = row(x, width, choice).iter().zip(row(biases, width, chosen[choice] as usize));
        out.iter_mut().zip(terms).for_each(|(out, (x, bias))| *out = x + bias);
    });
    Ok(())
}

pub fn moe<S: Simd>(mut cx: Context<'_, S>, moe: &Moe) -> Result<()> {
    let (chosen, shares) = route(&mut cx, moe.routing)?;
    let first = Factor::read(&cx, moe.gate.unwrap_or(moe.up))?;
    let up = Factor::read(&cx, moe.up)?;
    let down = Factor::read(&cx, moe.down)?;
    let Context { simd: s, pool, workspace, ledger, frame, .. } = cx;
    let picks = Picks::sort(ledger, chosen, moe.up.weight.experts)?;
    let hidden = frame.write(moe.hidden)?;
    let products = frame.write(moe.products)?;

    let norm = moe.norm.map(|norm| Normalizer::read(frame, norm)).transpose()?;
    let source = InputRows { norm, ..InputRows::picked(Numbers::read(frame, moe.x)?, moe.x.width, picks)? };
    let merge = if moe.gate.is_some() { Merge::Gate(moe.activation) } else { Merge::Activate(moe.activation) };
    let gated = Outputs::of_experts(&[first, up], merge, picks, hidden)?;
    let lowered = Outputs::of_experts(&[down], Merge::Nothing, picks, products)?;
    let is_streamed = RowClass::of(frame.rows(moe.x)) != RowClass::Many;
    let leads = is_streamed.then(|| linear::leads_of_outputs(&pool.placement(), &lowered)).flatten();
    let after = pool.lead_to(leads);
    linear::multiply(s, pool, workspace, source, &gated)?;
    pool.lead_to(after);

    let source = InputRows::picked(Numbers::F32(hidden), moe.up.weight.rows, picks)?;
    linear::multiply(s, pool, workspace, source, &lowered)?;

    let read = |value: Option<Value>| value.map(|value| frame.read(value)).transpose();
    let blend = Blend {
        parts: products,
        shares,
        count: moe.routing.shares.width,
        width: moe.out.width,
        shared: read(moe.shared.map(|shared| shared.product))?,
        gates: read(moe.shared.and_then(|shared| shared.gate))?,
        residual: read(moe.residual)?,
    };
    blend.store(s, pool, frame.write(moe.out)?);
    Ok(())
}

/// The columns of one token's output that are worth a task.
const PIECE: usize = 256;
/// Of an element that another core has written, in additions.
const REMOTE_COST: usize = 8;

/// The terms of a mixture's output.
#[derive(Clone, Copy)]
struct Blend<'a> {
    /// For each token, `count` parts of `width` elements.
    parts: &'a [f32],
    shares: &'a [f32],
    count: usize,
    width: usize,
    shared: Option<&'a [f32]>,
    /// The logits that gate `shared`.
    gates: Option<&'a [f32]>,
    residual: Option<&'a [f32]>,
}

impl Blend<'_> {
    fn store<S: Simd>(self, s: S, pool: &mut Pool, out: &mut [f32]) {
        let Self { count, width, .. } = self;
        // One token's parts lie in the caches of all cores, so they too are fetched by several.
        let piece = if width.is_multiple_of(PIECE) && out.len() == width { PIECE } else { width };
        pool.for_rows(out, piece, REMOTE_COST * count * piece, |index, out| {
            let (token, first) = (index * piece / width, index * piece % width);
            let parts = row(self.parts, count * width, token);
            let shares = row(self.shares, count, token);
            let [shared, residual] = [self.shared, self.residual].map(|all| all.map(|all| row(all, width, token)));
            vectorized!(s, {
                let gate = match self.gates {
                    Some(gates) => activate(s, Activation::Sigmoid, s.splat(gates[token])),
                    None => s.splat(1.0),
                };
                for at in (first..first + piece).step_by(LANES) {
                    let mut sum = s.zero();
                    for (index, &share) in shares.iter().enumerate() {
                        sum = s.mul_add(s.load(&row(parts, width, index)[at..]), s.splat(share), sum);
                    }
                    if let Some(shared) = shared {
                        sum = sum + s.load(&shared[at..]) * gate;
                    }
                    if let Some(residual) = residual {
                        sum = sum + s.load(&residual[at..]);
                    }
                    s.store(sum, &mut out[at - first..]);
                }
            });
        });
    }
}

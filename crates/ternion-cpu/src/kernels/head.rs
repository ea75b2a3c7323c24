//! The screened head, this back end's [`Shortcut`]. A narrow copy of a dense head, the *screen*, bounds every logit,
//! and the head itself is read only where the bounds leave a token a chance. So a logit is exact, or else it cannot be
//! chosen and is masked. Penalties and masks are applied to both bounds, and the usual kernels then choose the token.
//!
//! With `w'` a row's copy in the screen and `x'` the input as the screen's product rounds it,
//! `w·x - w'·x' = (w - w')·x + w'·(x - x')`, and by Cauchy-Schwarz neither term exceeds the product of its norms.
//! A first round takes the estimates at their word, and works out the panels that they favour. Those exact logits set a
//! high bar for the second round, which works out whatever the bounds cannot rule out.

use bytemuck::{cast, cast_slice_mut};
use ternion_plan::{Op, Result, SampledHead, SamplingRow, Shortcut};

use super::Context;
use super::linear::{self, Factor, InputRows, Outputs};
use super::mask::Masks;
use super::penalties::Penalties;
use super::row::row;
use super::sampling::contenders;
use crate::disjoint::Disjoint;
use crate::simd::{LANES, Simd, VectorMath, vectorized};
use crate::weights::{MatrixShape, Norms, Screen};

/// What is known of one row's logits in one panel.
const ESTIMATED: u8 = 0;
const WANTED: u8 = 1;
const EXACT: u8 = 2;

/// Past this a product may overflow, which no bound covers.
const LARGEST_INPUT: f64 = 1e15;
/// Covers the rounding of a logit as it is scaled and biased, and of the bounds themselves, as a share of each.
const SLACK: f32 = 16.0 * f32::EPSILON;
/// More than is lost of a logit when its terms underflow.
const LEAST_DOUBT: f32 = 1e-25;

/// With fewer tokens than this for each that top-k keeps, the screen saves too little.
const TOKENS_PER_KEPT: usize = 256;

/// Finds one at the end of `ops`, and says what the engine needs to know of it.
pub fn screened_head(ops: &[Op]) -> Option<(SampledHead, Shortcut)> {
    let head @ SampledHead { first_op, segment, .. } = SampledHead::find(ops)?;
    let shape = MatrixShape::of(segment.weight).ok()?;
    let bytes = Screen::bytes(shape, Screen::format(shape)?);
    Some((head, Shortcut { first_op, kernel: "screened_head".into(), bytes, most_rows: usize::MAX, suits }))
}

/// Whether few logits decide the token. Top-p needs the mass of all that top-k keeps.
fn suits(settings: &SamplingRow, vocabulary: usize) -> bool {
    match settings.top_k as usize {
        _ if settings.temperature == 0.0 => true,
        0 => settings.top_p >= 1.0,
        kept => kept <= vocabulary / TOKENS_PER_KEPT,
    }
}

/// Stands in for the head alone.
pub fn screened_logits<S: Simd>(cx: Context<'_, S>, op: SampledHead) -> Result<()> {
    let s = cx.simd;
    let width = op.penalize.logits.width;
    let rows = cx.frame.rows(op.x);
    let screen = cx.weights.screen(op.segment.weight)?;
    let head = Factor::read(&cx, op.segment)?;
    let source = InputRows::read(cx.frame, op.x)?;
    let x = cx.frame.read::<f32>(op.x)?;
    let settings = cx.frame.read::<SamplingRow>(op.settings)?;
    let penalties = Penalties::read(cx.frame, op.penalize)?;
    let masks = Masks::read(cx.frame, op.mask)?;
    let logits = cx.frame.write::<f32>(op.penalize.logits)?;
    let panels = width.div_ceil(LANES);
    let known = &mut cast_slice_mut(cx.ledger.words((rows * panels).div_ceil(4))?)[..rows * panels];
    known.fill(ESTIMATED);

    let estimate = Factor { matrix: screen.codes(), ..head };
    linear::multiply(s, cx.pool, cx.workspace, source, &Outputs::single(estimate, rows, logits)?)?;
    for is_wary in [false, true] {
        let marks = Disjoint::new(known);
        cx.pool.run_with_scratch(rows, [width; 3], |index, [lower, upper, scratch]| {
            // SAFETY: each row is one task.
            let known = unsafe { marks.part(index * panels, panels) };
            let doubt = is_wary.then(|| Doubt::of(s, row(x, op.x.width, index), head));
            let logits = row(logits, width, index);
            match doubt {
                Some(doubt) => doubt.bound(s, logits, known, screen.norms(), [lower, upper]),
                None => [&mut *lower, &mut *upper].into_iter().for_each(|bound| bound.copy_from_slice(logits)),
            }
            for bound in [&mut *lower, &mut *upper] {
                penalties.apply(index, bound);
                masks.apply(index, bound);
            }
            let mut want = |token: usize| known[token / LANES] = known[token / LANES].max(WANTED);
            if !contenders(s, [lower, upper], settings[index], scratch, &mut want) {
                (0..width).step_by(LANES).for_each(want);
            }
        })?;
        let is_wanted = |index: usize, panel: usize| known[index * panels + panel] == WANTED;
        linear::multiply_some(s, cx.pool, cx.workspace, source, &Outputs::single(head, rows, logits)?, is_wanted)?;
        known.iter_mut().for_each(|known| *known = if *known == WANTED { EXACT } else { *known });
    }
    cx.pool.for_rows(logits, width, width, |index, logits| {
        let panels = logits.chunks_mut(LANES).zip(row(known, panels, index));
        panels.filter(|(_, known)| **known == ESTIMATED).for_each(|(logits, _)| logits.fill(f32::NEG_INFINITY));
    });
    Ok(())
}

/// How far one row's estimates may be from its logits, for each unit of a matrix row's [`Norms`].
#[derive(Clone, Copy)]
struct Doubt {
    per_error: f32,
    per_copy: f32,
    least: f32,
}

impl Doubt {
    fn of<S: Simd>(s: S, x: &[f32], head: Factor<'_>) -> Self {
        let norm = x.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
        let norm = if norm <= LARGEST_INPUT { norm } else { f64::NAN };
        let moved = linear::rounding_of_input(s, x);
        let scale = f64::from(head.multiplier.abs() * (1.0 + SLACK));
        let least = LEAST_DOUBT * head.multiplier.abs().max(1.0);
        Self { per_error: (scale * (norm + moved)) as f32, per_copy: (scale * moved) as f32, least }
    }

    fn bound<S: Simd>(self, s: S, logits: &[f32], known: &[u8], norms: &[Norms], [lower, upper]: [&mut [f32]; 2]) {
        vectorized!(s, {
            for (panel, (&known, norms)) in known.iter().zip(norms).enumerate() {
                let logits = s.load(&logits[panel * LANES..]);
                let mut doubt = s.zero();
                if known == ESTIMATED {
                    doubt = s.mul_add(s.abs(logits), s.splat(SLACK), s.splat(self.least));
                    doubt = s.mul_add(cast(norms.error), s.splat(self.per_error), doubt);
                    doubt = s.mul_add(cast(norms.copy), s.splat(self.per_copy), doubt);
                }
                s.store(logits - doubt, &mut lower[panel * LANES..]);
                s.store(logits + doubt, &mut upper[panel * LANES..]);
            }
        })
    }
}

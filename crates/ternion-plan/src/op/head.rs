//! The operands of the output head that works out only the logits that can be chosen.

use crate::{Finish, InputPrecision, Linear, Mask, Op, Penalize, SamplingRow, Segment, Value};

/// A dense product, [`Penalize`], [`Mask`] and [`Op::Sample`]. A narrow copy of the matrix, the *screen*, bounds every
/// logit, and the product is taken in full only where the bounds leave a token a chance. The tokens are those of the
/// four ops.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScreenedHead {
    /// The normalized hidden states.
    pub x: Value,
    /// The head.
    pub segment: Segment,
    /// Its logits are only room to work in.
    pub penalize: Penalize,
    /// Of the same logits.
    pub mask: Mask,
    /// A [`SamplingRow`] for each row. Any are right, and those that it [suits](Self::suits) are fast.
    pub settings: Value,
    /// The tokens (`U32`), which may replace those that `penalize` reads.
    pub out: Value,
}

impl ScreenedHead {
    /// With fewer tokens than this for each that top-k keeps, the screen saves too little.
    const TOKENS_PER_KEPT: usize = 256;

    /// Whether few logits decide the token. Top-p needs the mass of all that top-k keeps.
    pub fn suits(settings: &SamplingRow, vocabulary: usize) -> bool {
        match settings.top_k as usize {
            _ if settings.temperature == 0.0 => true,
            0 => settings.top_p >= 1.0,
            kept => kept <= vocabulary / Self::TOKENS_PER_KEPT,
        }
    }

    /// The full head.
    pub fn product(&self) -> Linear {
        let finish = Finish::Store(vec![self.penalize.logits]);
        Linear { x: self.x, norm: None, precision: InputPrecision::Float, segments: vec![self.segment], finish }
    }

    /// What follows it.
    pub fn choice(&self) -> [Op; 3] {
        let Self { penalize, mask, settings, out, .. } = *self;
        [Op::Penalize(penalize), Op::Mask(mask), Op::Sample { logits: penalize.logits, settings, out }]
    }
}

//! Token masks.

use ternion_plan::{Mask, Result};

use super::Context;
use super::lookup::check_indices;
use super::row::row;
use crate::frame::Frame;

pub fn mask<S>(cx: Context<'_, S>, op: Mask) -> Result<()> {
    let masks = Masks::read(cx.frame, op)?;
    let width = op.logits.width;
    cx.pool.for_rows(cx.frame.write(op.logits)?, width, width, |row, logits| masks.apply(row, logits));
    Ok(())
}

/// A [`Mask`] with its inputs at hand, and checked.
pub struct Masks<'a> {
    choices: &'a [u32],
    masks: &'a [u32],
    words: usize,
}

impl<'a> Masks<'a> {
    pub fn read(frame: &Frame<'a>, Mask { choices, masks, .. }: Mask) -> Result<Self> {
        let choices: &[u32] = frame.read(choices)?;
        check_indices("mask", choices.iter().copied().filter(|&choice| choice != Mask::NONE), frame.rows(masks))?;
        Ok(Self { choices, masks: frame.read(masks)?, words: masks.width })
    }

    pub fn apply(&self, index: usize, logits: &mut [f32]) {
        let choice = self.choices[index];
        if choice == Mask::NONE {
            return;
        }
        // A grammar allows few tokens or nearly all, so most words are empty or full.
        for (logits, &word) in logits.chunks_mut(Mask::WORD_TOKENS).zip(row(self.masks, self.words, choice as usize)) {
            match word {
                u32::MAX => {}
                0 => logits.fill(f32::NEG_INFINITY),
                _ => {
                    for (bit, logit) in logits.iter_mut().enumerate() {
                        *logit = if (word >> bit) & 1 == 1 { *logit } else { f32::NEG_INFINITY };
                    }
                }
            }
        }
    }
}

//! Penalties and logit bias, over the whole vocabulary.

use super::Reference;
use crate::{Penalize, PenaltyRow, TokenRecord};

impl Reference {
    pub(super) fn penalized(&self, Penalize { logits, penalties, records, sampled }: Penalize) -> Vec<f64> {
        self.per_row(logits, |r, row| {
            let PenaltyRow { repetition, frequency, presence, span: [first, count], pending } =
                self.fields(penalties, r);
            let mut by_token = vec![TokenRecord::default(); row.len()];
            for record in (first..first + count).map(|at| self.fields::<TokenRecord>(records, at as usize)) {
                by_token[record.token as usize] = record;
            }
            if pending != PenaltyRow::NONE_PENDING
                && let Some(record) = by_token.get_mut(self.index(sampled, pending as usize))
            {
                record.in_output += 1;
            }
            let penalized = |(&logit, TokenRecord { in_output, in_prompt, bias, .. })| {
                let [repetition, frequency, presence, bias] = [repetition, frequency, presence, bias].map(f64::from);
                let biased: f64 = logit + bias;
                let factor = if in_prompt + in_output == 0 { 1.0 } else { repetition.powf(-biased.signum()) };
                biased * factor - frequency * f64::from(in_output) - presence * f64::from(in_output.min(1))
            };
            row.iter().zip(by_token).map(penalized).collect()
        })
    }
}

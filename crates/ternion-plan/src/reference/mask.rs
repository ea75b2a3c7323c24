//! Token masks.

use super::Reference;
use crate::Mask;

impl Reference {
    pub(super) fn masked(&self, Mask { logits, choices, masks }: Mask) -> Vec<f64> {
        self.per_row(logits, |r, row| {
            let choice = self.index(choices, r);
            let allows = |token: usize| {
                choice == Mask::NONE as usize || (self.row(masks, choice)[token / 32] as u32 >> (token % 32)) & 1 == 1
            };
            (0..row.len()).map(|token| if allows(token) { row[token] } else { f64::NEG_INFINITY }).collect()
        })
    }
}

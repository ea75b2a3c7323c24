//! The reference for routing, and for mixtures of experts.

use super::{Reference, activate, gated, largest};
use crate::{Activation, Moe, Routing, Value, Weight};

impl Reference {
    pub(super) fn route(&mut self, routing: Routing) {
        let tokens = self.get(routing.logits).chunks(routing.logits.width);
        let choices = tokens.flat_map(|logits| choose(routing, logits)).map(|(expert, share)| (expert as f64, share));
        let (chosen, shares) = choices.unzip();
        self.set(routing.chosen, chosen);
        self.set(routing.shares, shares);
    }

    pub(super) fn indexed_products(&self, x: Value, weight: Weight, chosen: Value) -> Vec<f64> {
        self.per_row(chosen, |token, experts| {
            let inputs = self.row(x, token).chunks(weight.cols).cycle();
            experts.iter().zip(inputs).flat_map(|(&expert, x)| self.product(x, weight, expert as usize)).collect()
        })
    }

    pub(super) fn weighted_sums(&self, x: Value, shares: Value) -> Vec<f64> {
        self.per_row(x, |token, row| {
            let mut sums = vec![0.0; x.width / shares.width];
            row.chunks(sums.len()).zip(self.row(shares, token)).for_each(|(part, &share)| add(&mut sums, share, part));
            sums
        })
    }

    pub(super) fn mixture(&self, moe: &Moe) -> Vec<f64> {
        let input = self.normed(moe.x, moe.norm);
        self.per_row(moe.routing.logits, |token, logits| {
            let x = &input[token * moe.x.width..][..moe.x.width];
            let mut sums = moe.residual.map_or(vec![0.0; moe.out.width], |it| self.row(it, token).to_vec());
            for (expert, share) in choose(moe.routing, logits) {
                let [gate, up] = [moe.gate, moe.up].map(|weight| self.product(x, weight, expert));
                add(&mut sums, share, &self.product(&gated(moe.activation, &gate, &up), moe.down, expert));
            }
            if let Some(shared) = moe.shared {
                let share = shared.gate.map_or(1.0, |gate| activate(Activation::Sigmoid, self.get(gate)[token]));
                add(&mut sums, share, self.row(shared.product, token));
            }
            sums
        })
    }
}

/// One token's experts and their shares.
fn choose(routing: Routing, logits: &[f64]) -> Vec<(usize, f64)> {
    // Adding zero makes the two zeros equal.
    let rank = |expert: usize| if logits[expert].is_nan() { f64::INFINITY } else { logits[expert] + 0.0 };
    let mut experts: Vec<usize> = (0..logits.len()).collect();
    experts.sort_by(|&a, &b| rank(b).total_cmp(&rank(a)));
    let (chosen, top) = (&experts[..routing.chosen.width], largest(logits));
    let weight = |&expert: &usize| (logits[expert] - top).exp();
    let total: f64 = if routing.renormalize { chosen } else { &experts }.iter().map(weight).sum();
    chosen.iter().map(|expert| (*expert, weight(expert) / total)).collect()
}

fn add(sums: &mut [f64], share: f64, terms: &[f64]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += share * term);
}

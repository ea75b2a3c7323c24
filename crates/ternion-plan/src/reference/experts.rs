//! The reference for routing, and for mixtures of experts.

use super::{Reference, activate, activated, gated, largest};
use crate::{Activation, ExpertGroups, Moe, Routing, Rows, ScoreFunction, Segment, Value, Weight};

impl Reference {
    pub(super) fn route(&mut self, routing: Routing) {
        let tokens = 0..self.get(routing.logits).len() / routing.logits.width;
        let choices = tokens.flat_map(|token| self.choose(routing, token));
        let (chosen, shares) = choices.map(|(expert, share)| (expert as f64, share)).unzip();
        self.set(routing.chosen, chosen);
        self.set(routing.shares, shares);
    }

    /// One token's experts and their shares.
    fn choose(&self, routing: Routing, token: usize) -> Vec<(usize, f64)> {
        let logits = self.row(routing.logits, token);
        let mut ranks = self.row(routing.ranking.unwrap_or(routing.logits), token).to_vec();
        for (rank, bias) in ranks.iter_mut().zip(routing.bias.map_or(&[][..], |bias| self.get(bias))) {
            *rank = activate(Activation::Sigmoid, *rank) + bias;
        }
        let experts = best_first(&ranks);
        let chosen = &experts[..routing.chosen.width];
        let top = largest(logits);
        let weight = |&expert: &usize| match routing.score {
            ScoreFunction::Softmax => (logits[expert] - top).exp(),
            ScoreFunction::Sigmoid => activate(Activation::Sigmoid, logits[expert]),
        };
        let total: f64 = match (routing.score, routing.renormalize) {
            (ScoreFunction::Softmax, false) => experts.iter().map(weight).sum(),
            (ScoreFunction::Softmax, true) => chosen.iter().map(weight).sum(),
            (ScoreFunction::Sigmoid, false) => 1.0,
            (ScoreFunction::Sigmoid, true) => chosen.iter().map(weight).sum::<f64>() + f64::from(Routing::LEAST_TOTAL),
        };
        let factor = |expert: usize| routing.factors.map_or(1.0, |factors| self.get(factors)[expert]);
        chosen.iter().map(|&expert| (expert, weight(&expert) / total * factor(expert))).collect()
    }

    pub(super) fn with_biases(&self, x: Value, biases: Value, chosen: Value) -> Vec<f64> {
        let width = x.width / chosen.width;
        let parts = self.get(x).chunks(width).zip(self.get(chosen));
        parts.flat_map(|(part, &expert)| super::added(part, &self.get(biases)[expert as usize * width..])).collect()
    }

    pub(super) fn indexed_products(&self, x: Value, weight: Weight, chosen: Value) -> Vec<f64> {
        self.per_row(chosen, |token, experts| {
            let inputs = self.row(x, token).chunks(weight.cols).cycle();
            experts.iter().zip(inputs).flat_map(|(&expert, x)| self.product(x, weight, expert as usize)).collect()
        })
    }

    pub(super) fn weighted_sums(&self, x: Value, shares: Value, parts: usize) -> Vec<f64> {
        self.per_row(if x.rows == Rows::One { shares } else { x }, |token, _| {
            let [row, shares] = [x, shares].map(|it| self.row(it, if it.rows == Rows::One { 0 } else { token }));
            let of_set = |shares: &[f64]| {
                let mut sums = vec![0.0; x.width / parts];
                row.chunks(sums.len()).zip(shares).for_each(|(part, &share)| add(&mut sums, share, part));
                sums
            };
            shares.chunks(parts).flat_map(of_set).collect()
        })
    }

    pub(super) fn mixture(&self, moe: &Moe) -> Vec<f64> {
        let input = self.normed(moe.x, moe.norm);
        self.per_row(moe.routing.logits, |token, _| {
            let x = &input[token * moe.x.width..][..moe.x.width];
            let mut sums = moe.residual.map_or(vec![0.0; moe.out.width], |it| self.row(it, token).to_vec());
            for (expert, share) in self.choose(moe.routing, token) {
                let project = |x: &[f64], Segment { weight, bias }| {
                    let product = self.product(x, weight, expert);
                    bias.map_or(product.clone(), |bias| super::added(&product, &self.get(bias)[expert * weight.rows..]))
                };
                let hidden = match moe.gate {
                    Some(gate) => gated(moe.activation, &project(x, gate), &project(x, moe.up)),
                    None => activated(moe.activation, &project(x, moe.up)),
                };
                add(&mut sums, share, &project(&hidden, moe.down));
            }
            if let Some(shared) = moe.shared {
                let share = shared.gate.map_or(1.0, |gate| activate(Activation::Sigmoid, self.get(gate)[token]));
                add(&mut sums, share, self.row(shared.product, token));
            }
            sums
        })
    }
}

/// The indices of `scores`, with NaN first and the lower index first among equals.
pub fn best_first(scores: &[f64]) -> Vec<usize> {
    // Adding zero makes the two zeros equal.
    let rank = |index: usize| if scores[index].is_nan() { f64::INFINITY } else { scores[index] + 0.0 };
    let mut indices = Vec::from_iter(0..scores.len());
    indices.sort_by(|&a, &b| rank(b).total_cmp(&rank(a)));
    indices
}

pub fn keep_groups(scores: &[f64], groups: ExpertGroups) -> Vec<f64> {
    let size = scores.len() / groups.count;
    let worth = |group: &[f64]| {
        let mut best = Vec::from_iter(group.iter().map(|&score| (score as f32).max(f32::NEG_INFINITY)));
        best.sort_by(|a, b| b.total_cmp(a));
        f64::from(if groups.sums_best_two { best[0] + best[1] } else { best[0] })
    };
    let kept = &best_first(&Vec::from_iter(scores.chunks(size).map(worth)))[..groups.kept];
    let stays = |expert: usize| kept.contains(&(expert / size)) || scores[expert].is_nan();
    (0..scores.len()).map(|expert| if stays(expert) { scores[expert] } else { f64::NEG_INFINITY }).collect()
}

fn add(sums: &mut [f64], share: f64, terms: &[f64]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += share * term);
}

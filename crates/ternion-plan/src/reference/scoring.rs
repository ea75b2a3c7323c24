//! Log-probabilities, by sorting the whole vocabulary.

use super::sampling::argmax;
use super::{Reference, log_sum_exp};
use crate::{FROM_SAMPLED, LogProb, NO_TOKEN, Query};

impl Reference {
    pub(super) fn log_prob(&mut self, LogProb { logits, queries, sampled, top_tokens, out }: LogProb) {
        let mut tokens = Vec::new();
        let mut logprobs = Vec::new();
        for (r, row) in self.get(logits).chunks(logits.width).enumerate() {
            let Query { target, top } = self.fields(queries, r);
            let target = target.checked_sub(FROM_SAMPLED).map_or(target as usize, |r| self.index(sampled, r as usize));
            let row = if argmax(row) == NO_TOKEN { &[] } else { row };
            let total = log_sum_exp(row);
            logprobs.push(row.get(target).map_or(f64::NAN, |logit| logit - total));

            let mut order: Vec<usize> = (0..row.len()).collect();
            order.sort_by(|&a, &b| row[b].partial_cmp(&row[a]).expect("the row has no NaN"));
            order.truncate(top as usize);
            for token in (0..top_tokens.width).map(|place| order.get(place)) {
                tokens.push(token.map_or(NO_TOKEN.into(), |&token| token as f64));
                logprobs.push(token.map_or(f64::NEG_INFINITY, |&token| row[token] - total));
            }
        }
        self.set(top_tokens, tokens);
        self.set(out, logprobs);
    }
}

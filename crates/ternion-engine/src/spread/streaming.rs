//! Decides from which length on a step has a GPU borrow the CPU's weights, and so how long steps should be.
//!
//! The length comes from the plan and not from a clock, so the same request gives the same bits each time.

use ternion_plan::{Backend, Piece, Weight};

use crate::Limits;
use crate::step::Step;
use crate::traffic::share_read;

/// No shorter step streams, since values that pass between the devices then take as long as the products.
const LEAST_TOKENS: usize = 32;
/// A whole step is this many times as long as one that only just pays for the copies.
const STEP_FACTOR: usize = 4;
/// Beyond this, the working memory would cost decode too many layers.
const MOST_STEP_TOKENS: usize = 4096;
/// Carrying a cached position to the GPU takes about as long as the CPU takes for so many tokens to attend to it.
const QUERIES_PER_CARRY: f64 = 32.0;
/// A token's products take about as long as attending to so many positions.
const POSITIONS_PER_TOKEN: f64 = 16_384.0;

/// How the body's second program, for long steps, gets its weights.
#[derive(Clone, Debug)]
pub struct Streaming {
    /// The fewest tokens in a step that runs it.
    pub least_tokens: usize,
    /// The tokens that make good use of one round of copies.
    pub(crate) ample_tokens: usize,
    /// The places of the CPU and of the GPU in the list of devices.
    pub(crate) lender: usize,
    pub(crate) borrower: usize,
    pub(crate) layers: Vec<Vec<Weight>>,
    /// What that takes of the borrower's memory.
    pub(crate) bytes: u64,
    /// Whether the caches that it would have to carry count against a step.
    weighs_caches: bool,
}

impl Streaming {
    /// `None` if there is nothing to lend, or the borrower cannot take it.
    pub(crate) fn new(
        (pieces, layers): (&[Piece], Vec<Vec<Weight>>),
        [lender, borrower]: [usize; 2],
        backend: &dyn Backend,
        is_forced: bool,
    ) -> Option<Self> {
        let terms = backend.loan_terms(&layers).filter(|_| !layers.is_empty())?;
        let bytes: u64 = layers.iter().flatten().map(|&weight| backend.packed_bytes(weight)).sum();
        let mut products = 0.0;
        for op in pieces.iter().filter(|piece| piece.device == borrower).flat_map(|piece| &piece.ops) {
            let lent =
                op.operands().weights.into_iter().filter(|weight| layers.iter().flatten().any(|it| it.id == weight.id));
            products += share_read(op, 1) * lent.map(|it| (it.experts * it.rows * it.cols) as f64).sum::<f64>();
        }
        let paying = LEAST_TOKENS.max((terms.products_per_byte * bytes as f64 / products) as usize);
        let least_tokens = if is_forced { LEAST_TOKENS } else { paying };
        let ample_tokens = (STEP_FACTOR * paying).next_power_of_two().min(MOST_STEP_TOKENS);
        let weighs_caches = !is_forced && pieces.iter().any(|piece| !piece.lent_caches.is_empty());
        Some(Self { least_tokens, ample_tokens, lender, borrower, layers, bytes: terms.bytes, weighs_caches })
    }

    /// Beside a short prompt, sequences in decode may bring more cache than the GPU saves.
    pub(crate) fn pays_in(&self, step: &Step) -> bool {
        let Some(spare_tokens) = step.tokens.len().checked_sub(self.least_tokens) else { return false };
        let saved = |&[first, count]: &[u32; 2]| {
            f64::from(step.positions[first as usize]) * (f64::from(count) - QUERIES_PER_CARRY)
        };
        !self.weighs_caches
            || spare_tokens as f64 * POSITIONS_PER_TOKEN + step.spans.iter().map(saved).sum::<f64>() >= 0.0
    }

    /// Which of the lent layers has `weight`.
    pub(crate) fn layer_of(&self, weight: Weight) -> Option<usize> {
        self.layers.iter().position(|layer| layer.iter().any(|it| it.id == weight.id))
    }

    /// The length of a whole step, `stretch` times the usual. A caller that asks for unusually short ones keeps them.
    pub(crate) fn step_tokens(&self, asked: usize, stretch: usize) -> usize {
        let stretched = (stretch * self.ample_tokens.max(Limits::STEP_TOKENS)).min(MOST_STEP_TOKENS);
        if asked < Limits::STEP_TOKENS { asked } else { stretched }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_does_not_stream_if_its_sequences_in_decode_bring_more_cache_than_its_prompt_pays_for() {
        let streaming = Streaming {
            least_tokens: 32,
            ample_tokens: 128,
            lender: 1,
            borrower: 0,
            layers: Vec::new(),
            bytes: 0,
            weighs_caches: true,
        };
        // Each sequence has so many cached tokens, and so many in the step.
        let pays = |sequences: &[(usize, usize)]| {
            let mut step = Step::default();
            sequences.iter().for_each(|&(cached, new)| step.push(&vec![0; new], cached, [&[]; 2], [0; 2]));
            streaming.pays_in(&step)
        };
        assert!(!pays(&[(0, 31)]) && pays(&[(0, 32)]) && pays(&[(100_000, 32)]));
        assert!(!pays(&[(30_000, 1), (30_000, 1), (0, 64)]));
        assert!(pays(&[(30_000, 1), (30_000, 1), (0, 512)]));
    }
}

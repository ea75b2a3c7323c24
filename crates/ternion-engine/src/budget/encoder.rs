//! Sizes the steps of a model that takes each sequence whole, and so has no cache to share memory with.

use ternion_plan::{BLOCK_TOKENS, Backend, CachePool, Plan, Rows, Sizes};

use super::costs::Costs;
use super::{Budget, greatest, megabytes};
use crate::{Error, LoweredStage, Memory, Result, Setting};

/// A step has room for a sequence in every so many of its usual tokens. Each may take a block, however short it is.
const TOKENS_PER_SEQUENCE: usize = 8;

impl Budget {
    /// The sizes of a step of `plan` that has up to this many tokens.
    pub fn encoder_step(&self, plan: &Plan, tokens: usize) -> Sizes {
        let sequences = tokens.min(self.limits.step_tokens).div_ceil(TOKENS_PER_SEQUENCE);
        let is_used = |pool| plan.graph.values().iter().any(|(value, _)| value.rows == Rows::Blocks(pool));
        let blocks = CachePool::ALL.map(|pool| if is_used(pool) { tokens / BLOCK_TOKENS + sequences } else { 0 });
        let table_entries = blocks.iter().sum();
        let outputs = plan.cell_tokens.map_or(sequences, |each| tokens / each);
        Sizes {
            tokens,
            longest: tokens,
            sequences,
            outputs,
            slots: sequences,
            blocks,
            table_entries,
            ..Sizes::default()
        }
    }

    /// Enough for the longest sequence, and to keep the device busy.
    pub fn most_encoded_tokens(&self) -> usize {
        self.wanted.max(self.limits.step_tokens)
    }

    /// The longest sequence, the largest step, and the memory that those take.
    pub fn fit_encoder(
        &self,
        plan: &Plan,
        programs: &[LoweredStage],
        backend: &dyn Backend,
    ) -> Result<(usize, Sizes, Memory)> {
        let Self { wanted, source, .. } = *self;
        let costs = Costs::new(plan, programs, false, self.limits.step_tokens, (0, backend));
        let memory = |tokens| costs.memory_at(self.encoder_step(plan, tokens));
        let fits = |tokens| {
            memory(tokens).total() <= self.bytes && costs.can_address_blocks(self.encoder_step(plan, tokens).blocks)
        };
        let most = self.most_encoded_tokens();
        let tokens = if fits(most) {
            most
        } else {
            BLOCK_TOKENS * greatest(0, most / BLOCK_TOKENS, |it| fits(it * BLOCK_TOKENS))
        };
        let budget = megabytes(self.bytes);
        if tokens == 0 || tokens < wanted && self.limits.context.is_some() {
            let (length, remedies): (_, &[_]) = match tokens {
                0 => (wanted.min(BLOCK_TOKENS), &[Setting::Quantization, Setting::Memory]),
                _ => (wanted, &[Setting::Context, Setting::Memory]),
            };
            let needed = megabytes(memory(length).total());
            let message =
                format!("the model needs {needed} of memory for a text of {length} tokens, and {source} {budget}");
            return Err(Error::DoesNotFit { message, remedies });
        }
        if tokens < wanted {
            tracing::warn!(
                "the longest text is shrunk from {wanted} to {tokens} tokens, to fit the {budget} that {source}"
            );
        }
        Ok((wanted.min(tokens), self.encoder_step(plan, tokens), memory(tokens)))
    }
}

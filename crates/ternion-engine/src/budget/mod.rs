//! Shares memory out among the steps, the KV cache and the recurrent states, and so sizes the batch and the context.

mod costs;

use ternion_plan::{BLOCK_TOKENS, Backend, Plan, Rows, Sizes};

use self::costs::Costs;
pub use self::costs::{Memory, megabytes};
use crate::scheduler::Resources;
use crate::speculation::Prices;
use crate::{Duty, Limits, Penalties, Result, Routine, Speculation};

/// Logits are computed for at most this many rows at once when scoring, since each row is as wide as the vocabulary.
const SCORED_ROWS: usize = 64;
/// Left to the driver and the rest of the process, when no budget is given.
const HEADROOM_BYTES: u64 = 256 << 20;
/// The default batch is one whose sequences all fit at this length.
const TYPICAL_TOKENS: usize = 1024;
/// A service exceeds its share of the memory sooner than it shrinks its context below this.
const USEFUL_CONTEXT: usize = 4096;
/// However small the batch, a service may keep two full contexts, so that one request need not evict all others.
const LEAST_CONTEXTS: usize = 2;
/// A service would like a saved recurrent state for every so many blocks of its pool.
const BLOCKS_PER_STATE: usize = 8;
/// With no KV cache, blocks only index the saved states, and cost a few hundred bytes of the host's memory each.
const INDEX_BLOCKS: usize = 1 << 18;

pub struct Fit {
    pub context: usize,
    pub memory: Memory,
    pub resources: Resources,
}

struct Shares {
    step: Sizes,
    /// The batch.
    seats: usize,
    context: usize,
    /// In the pool.
    blocks: usize,
}

pub struct Budget {
    limits: Limits,
    /// The context, if memory allows.
    wanted: usize,
    bytes: u64,
    /// What sets `bytes`, as the end of a sentence.
    source: &'static str,
    /// The part of what the weights leave that a service takes, unless it needs more.
    share: f64,
    /// The tokens of the pool that it would like for each sequence of its batch.
    tokens_each: usize,
    /// The batch, if memory allows.
    sequences: usize,
    /// The most rows in a step that has drafts, or zero.
    draft_rows: usize,
}

impl Budget {
    pub fn new(backend: &dyn Backend, limits: Limits, speculates: bool) -> Result<Self> {
        // Other programs need the host's memory too, and a processor is bound by arithmetic at a smaller batch.
        let (share, tokens_each, default_batch) =
            if backend.uses_host_memory() { (0.25, TYPICAL_TOKENS, 32) } else { (0.9, usize::MAX, 256) };
        let free = backend.available_memory()?;
        let (bytes, source, share, tokens_each) = match limits.max_memory {
            Some(bytes) if bytes <= free => (bytes, "--max-memory allows", 1.0, usize::MAX),
            Some(_) | None => (free.saturating_sub(HEADROOM_BYTES), "the device can spare", share, tokens_each),
        };
        let sequences = match limits.duty {
            Duty::Batch(sequences) => sequences,
            Duty::Service { sequences } => sequences.unwrap_or(default_batch),
        };
        let wanted = limits.context.unwrap_or(limits.model_context);
        let draft_rows = if speculates { Prices::most_rows(backend) } else { 0 };
        Ok(Self { limits, wanted, bytes, source, share, tokens_each, sequences, draft_rows })
    }

    pub fn largest_step(&self, vocabulary: usize) -> Sizes {
        self.step(self.sequences, self.limits.step_tokens, vocabulary)
    }

    /// A screen only adds speed, and may take a quarter of what the model's own weights leave.
    pub fn affords_screen(&self, plan: &Plan, routines: &[Routine], backend: &dyn Backend) -> bool {
        let Costs { weights, screen, .. } = Costs::new(plan, routines, backend);
        4 * screen <= self.bytes.saturating_sub(weights - screen)
    }

    pub fn fit(&self, plan: &Plan, routines: &[Routine], backend: &dyn Backend) -> Result<Fit> {
        let costs = &Costs::new(plan, routines, backend);
        let serves = matches!(self.limits.duty, Duty::Service { .. });
        let Shares { step, seats, context, blocks } =
            if serves { self.fit_service(costs) } else { self.fit_batch(costs) }?;
        if !costs.can_address(step) {
            let kind = backend.info().kind;
            return Err(ternion_plan::Error::OutOfMemory(format!(
                "{kind}: this device cannot address the states or histories of {seats} sequences at once; use a \
                 smaller --max-batch or --ctx-size"
            ))
            .into());
        }
        let table_entries = seats * context.div_ceil(BLOCK_TOKENS);
        let step = costs.on_device(Sizes { blocks, table_entries, ..step });
        // A prompt's token takes a processor far longer than a GPU, beside what a decode step takes anyway.
        let beside_decode = step.tokens.div_ceil(if backend.uses_host_memory() { 16 } else { 4 });
        let resources = Resources {
            step,
            seats,
            drafting: None,
            vocabulary: plan.vocabulary,
            blocks,
            beside_decode,
            recurrent: costs.state > 0,
            serves,
        };
        Ok(Fit { context, memory: costs.memory(step), resources })
    }

    fn fit_batch(&self, costs: &Costs) -> Result<Shares> {
        let step = self.affordable_step(costs, self.sequences);
        let fixed = costs.memory(step).total();
        let bytes = self.bytes.min(fixed.saturating_add(costs.largest_cache()));
        let context = self.context(bytes, fixed, costs.block * self.sequences as u64)?;
        Ok(Shares { step, seats: self.sequences, context, blocks: self.sequences * context.div_ceil(BLOCK_TOKENS) })
    }

    /// The pool holds at least one whole context, so the oldest sequence can always finish.
    fn fit_service(&self, costs: &Costs) -> Result<Shares> {
        let share = costs.weights + (self.bytes.saturating_sub(costs.weights) as f64 * self.share) as u64;
        let typical = costs.cache(self.wanted.min(TYPICAL_TOKENS));
        let (mut step, mut seats) = (self.affordable_step(costs, self.sequences), self.sequences);
        while self.limits.duty == (Duty::Service { sequences: None })
            && seats > 1
            && (costs.memory(step).total() + seats as u64 * typical > share || !costs.can_address(step))
        {
            seats /= 2;
            step = self.affordable_step(costs, seats);
        }
        let fixed = costs.memory(step).total();
        let least_context = self.limits.context.unwrap_or(self.wanted.min(USEFUL_CONTEXT));
        let bytes = share.max(fixed + costs.cache(least_context)).min(self.bytes);
        let context = self.context(bytes.min(fixed.saturating_add(costs.largest_cache())), fixed, costs.block)?;

        // The rest keeps more sequences and prefixes. States get half of it, or whatever the blocks do not want.
        let (rest, one_context) = (bytes - fixed - costs.cache(context), context.div_ceil(BLOCK_TOKENS));
        let for_batch = seats * context.min(self.tokens_each).div_ceil(BLOCK_TOKENS);
        let more_blocks = for_batch.max(LEAST_CONTEXTS * one_context) - one_context;
        let more_blocks =
            more_blocks.min(if costs.block == 0 { INDEX_BLOCKS } else { costs.most(Rows::Blocks) - one_context });
        let slots = ((one_context + more_blocks) / BLOCKS_PER_STATE).min(costs.most(Rows::Slots));
        let more_slots = slots.saturating_sub(step.slots);
        let for_states = rest - (more_blocks as u64 * costs.block).min(rest / 2);
        let more_slots = more_slots.min(for_states.checked_div(costs.state).unwrap_or(0) as usize);
        step.slots += more_slots;
        let affordable = (rest - more_slots as u64 * costs.state).checked_div(costs.block).unwrap_or(u64::MAX);
        Ok(Shares { step, seats, context, blocks: one_context + more_blocks.min(affordable as usize) })
    }

    /// Longer steps are only a little faster, and not worth much of the room for the cache.
    fn affordable_step(&self, costs: &Costs, sequences: usize) -> Sizes {
        let mut tokens = self.limits.step_tokens;
        loop {
            let step = self.step(sequences, tokens, costs.plan.vocabulary);
            if tokens <= Limits::STEP_TOKENS || costs.memory(step).working <= self.bytes / 16 {
                return step;
            }
            tokens = (tokens / 2).max(Limits::STEP_TOKENS);
        }
    }

    /// The sizes of a step, with no cache yet.
    fn step(&self, sequences: usize, tokens: usize, vocabulary: usize) -> Sizes {
        let tokens = tokens.min(self.wanted * sequences);
        let (tokens, outputs, slots) = match self.limits.duty {
            Duty::Batch(_) => (tokens.max(sequences), sequences.max(SCORED_ROWS.min(tokens)), sequences),
            // A prompt must find room beside a full batch of decode. A sequence may read one state while it writes
            // another, and two conversations' states are kept beyond those.
            Duty::Service { .. } => (tokens.max(sequences + SCORED_ROWS), sequences + SCORED_ROWS, 2 * sequences + 4),
        };
        let table_entries = sequences * self.wanted.div_ceil(BLOCK_TOKENS);
        // To the device, each drafted token is a sequence in decode, which borrows another's table.
        let sequences = sequences.max(self.draft_rows.min(sequences * (1 + Speculation::MAX_TOKENS)).min(outputs));
        let records = sequences * vocabulary.min(self.wanted + Penalties::MAX_BIASES);
        Sizes { tokens, sequences, outputs, slots, records, table_entries, ..Sizes::default() }
    }

    /// The context that fits in `bytes`, given what is needed besides the cache, and for each block of the context.
    fn context(&self, bytes: u64, fixed: u64, per_block: u64) -> Result<usize> {
        let Self { wanted, source, .. } = *self;
        // With no cache, any context fits if the rest does.
        let blocks = bytes.checked_sub(fixed).map_or(0, |spare| spare.checked_div(per_block).unwrap_or(u64::MAX));
        let fitting = (blocks as usize).saturating_mul(BLOCK_TOKENS);
        if fitting >= wanted {
            return Ok(wanted);
        }
        let budget = megabytes(bytes);
        if fitting > 0 && self.limits.context.is_none() {
            tracing::warn!(
                "the context is shrunk from {wanted} to {fitting} tokens, to fit the {budget} that {source}"
            );
            return Ok(fitting);
        }
        let (context, remedy) = match fitting {
            0 if matches!(self.limits.duty, Duty::Service { sequences: Some(2..) }) => {
                (wanted.min(BLOCK_TOKENS), "use a smaller --max-batch, a smaller model, or more memory".to_owned())
            }
            0 => (wanted.min(BLOCK_TOKENS), "use a smaller model, --quantize if it has floats, or more memory".into()),
            _ => (wanted, format!("a --ctx-size of {fitting} would fit")),
        };
        let needed = megabytes(fixed + context.div_ceil(BLOCK_TOKENS) as u64 * per_block);
        let at_context = if per_block == 0 { String::new() } else { format!(" with a context of {context}") };
        let message = format!("the model needs {needed} of memory{at_context}, and {source} {budget}; {remedy}");
        Err(ternion_plan::Error::OutOfMemory(message).into())
    }
}

//! Shares memory out among the steps, the KV cache and the recurrent states, and so sizes the batch and the context.

mod costs;
mod setup;

use ternion_plan::{BLOCK_TOKENS, Backend, BackendKind, Plan, Rows, Sizes};

use self::costs::Costs;
pub use self::costs::{Memory, megabytes};
use self::setup::Setup;
use crate::cache::BLOCKS_PER_STATE;
use crate::scheduler::Resources;
use crate::speculation::Prices;
use crate::{Duty, Limits, Penalties, Result, Routine, Speculation};

/// Logits are computed for at most this many rows at once when scoring, since each row is as wide as the vocabulary.
const SCORED_ROWS: usize = 64;
/// Left to the driver and the rest of the process.
const HEADROOM_BYTES: u64 = 256 << 20;
/// A step has room for this many penalty records for each sequence, and for one history of the greatest length. It is
/// about the number of distinct tokens in a text of 25,000.
const TYPICAL_RECORDS: usize = 4096;
/// Unless it is given a budget, the CPU keeps old prefixes of this many tokens, and more only as the load grows.
const PREFIX_TOKENS: usize = 32 << 10;
/// The default batch is one whose sequences all fit at this length.
const TYPICAL_TOKENS: usize = 1024;
/// A service exceeds its share of the memory sooner than it shrinks its context below this.
const USEFUL_CONTEXT: usize = 4096;
/// However small the batch, a service may keep two full contexts, so that one request need not evict all others.
const LEAST_CONTEXTS: usize = 2;
/// With no KV cache, blocks only index the saved states, and cost a few hundred bytes of the host's memory each.
const INDEX_BLOCKS: usize = 1 << 18;

pub struct Fit {
    pub context: usize,
    pub memory: Memory,
    pub resources: Resources,
    pub has_screen: bool,
}

struct Shares {
    step: Sizes,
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
        // A user who gives a budget may know that little else needs the memory.
        let most = free - HEADROOM_BYTES.min(free / 8);
        let (bytes, source, share, tokens_each) = match limits.max_memory {
            Some(bytes) if bytes <= most => (bytes, "--max-memory allows", 1.0, usize::MAX),
            Some(_) => (most, "the device can spare", 1.0, usize::MAX),
            None => (free.saturating_sub(HEADROOM_BYTES), "the device can spare", share, tokens_each),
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

    pub fn fit(&self, plan: &Plan, routines: &[Routine], backend: &dyn Backend) -> Result<Fit> {
        let [screened, plain] = [true, false].map(|has_screen| Costs::new(plan, routines, has_screen, backend));
        let setup = &self.choose(&screened, &plain);
        let Setup { costs, seats, .. } = *setup;
        let serves = matches!(self.limits.duty, Duty::Service { .. });
        let Shares { step, context, blocks } = if serves { self.fit_service(setup) } else { self.fit_batch(setup) }?;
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
        // A GPU's driver commits its buffers at once, also where they lie in the host's memory.
        let follows_load = backend.info().kind == BackendKind::Cpu && self.limits.max_memory.is_none();
        let resources = Resources {
            step,
            seats,
            drafting: None,
            vocabulary: plan.vocabulary,
            blocks,
            prefix_blocks: if follows_load { PREFIX_TOKENS / BLOCK_TOKENS } else { usize::MAX },
            beside_decode,
            recurrent: costs.state > 0,
            serves,
        };
        Ok(Fit { context, memory: costs.memory(step), resources, has_screen: costs.has_screen })
    }

    fn fit_batch(&self, setup: &Setup) -> Result<Shares> {
        let context = self.context(self.bytes, setup, setup.costs.block * setup.seats as u64)?;
        Ok(Shares { step: setup.step, context, blocks: setup.seats * context.div_ceil(BLOCK_TOKENS) })
    }

    /// The pool holds at least one whole context, so the oldest sequence can always finish.
    fn fit_service(&self, setup: &Setup) -> Result<Shares> {
        let Setup { costs, seats, mut step, fixed, most_cache } = *setup;
        let least_context = self.limits.context.unwrap_or(self.wanted.min(USEFUL_CONTEXT));
        let bytes = self.service_bytes(costs).max(fixed + costs.cache(least_context)).min(self.bytes);
        let context = self.context(bytes, setup, costs.block)?;

        // The rest keeps more sequences and prefixes. States to go with those blocks may take up to half of it.
        let one_context = context.div_ceil(BLOCK_TOKENS);
        let rest = (bytes - fixed).min(most_cache) - costs.cache(context);
        let for_batch = seats * context.min(self.tokens_each).div_ceil(BLOCK_TOKENS);
        let addressable = if costs.block == 0 { one_context + INDEX_BLOCKS } else { costs.most(Rows::Blocks) };
        let wanted_blocks = for_batch.max(LEAST_CONTEXTS * one_context).min(addressable);
        let more_slots =
            |blocks| usize::min(blocks / BLOCKS_PER_STATE, costs.most(Rows::Slots)).saturating_sub(step.slots);
        let blocks = greatest(one_context, wanted_blocks, |blocks| {
            (blocks - one_context) as u64 * costs.block + (more_slots(blocks) as u64 * costs.state).min(rest / 2)
                <= rest
        });
        let affordable_slots = (bytes - fixed - blocks as u64 * costs.block).checked_div(costs.state).unwrap_or(0);
        step.slots += more_slots(blocks).min(affordable_slots as usize);
        Ok(Shares { step, context, blocks })
    }

    /// What a service takes in all, unless it needs more.
    fn service_bytes(&self, costs: &Costs) -> u64 {
        costs.weights + (self.bytes.saturating_sub(costs.weights) as f64 * self.share) as u64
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
        let longest_history = vocabulary.min(self.wanted + Penalties::MAX_BIASES);
        let records = (sequences * longest_history).min(longest_history + sequences * TYPICAL_RECORDS);
        Sizes { tokens, sequences, outputs, slots, records, table_entries, ..Sizes::default() }
    }

    /// The context that fits in `bytes`, given the bytes for each of its blocks.
    fn context(&self, bytes: u64, setup: &Setup, per_block: u64) -> Result<usize> {
        let Self { wanted, source, .. } = *self;
        let Setup { costs, fixed, most_cache, .. } = *setup;
        let bytes = if per_block == 0 { bytes } else { bytes.min(fixed.saturating_add(costs.largest_cache())) };
        // With no cache, any context fits if the rest does.
        let room = bytes.checked_sub(fixed).map(|room| room.min(most_cache));
        let blocks = room.map_or(0, |room| room.checked_div(per_block).unwrap_or(u64::MAX));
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

/// The greatest number from `least` to `most` that `fits`, given that `least` does, and all below one that does.
fn greatest(mut least: usize, mut most: usize, fits: impl Fn(usize) -> bool) -> usize {
    while least < most {
        let middle = most - (most - least) / 2;
        if fits(middle) {
            least = middle;
        } else {
            most = middle - 1;
        }
    }
    least
}

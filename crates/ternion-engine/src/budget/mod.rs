//! Shares memory out among the steps, the KV cache and the recurrent states, and so sizes the batch and the context.

mod costs;
mod encoder;
mod setup;

use ternion_plan::{BLOCK_TOKENS, Backend, CachePool, Plan, RowClass, Rows, Sizes};

pub use self::costs::{Costs, Memory, megabytes};
use self::setup::Setup;
use crate::cache::BLOCKS_PER_STATE;
use crate::images::Sight;
use crate::scheduler::Resources;
use crate::speculation::Prices;
use crate::{Error, Limits, LoweredStage, Penalties, Result, Setting, Speculation, Workload};

/// Logits are computed for at most this many rows at once when scoring, since each row is as wide as the vocabulary.
const SCORED_ROWS: usize = 64;
/// Left to the driver and the rest of the process.
pub const HEADROOM_BYTES: u64 = 256 << 20;
/// A step has room for this many penalty records for each sequence, and for one history of the greatest length. It is
/// about the number of distinct tokens in a text of 25,000.
const TYPICAL_RECORDS: usize = 4096;
/// Unless it is given a budget, the CPU keeps old prefixes of this many tokens, and more only as the load grows.
const PREFIX_TOKENS: usize = 32 << 10;
/// The default batch is one whose sequences all fit at this length.
const TYPICAL_TOKENS: usize = 1024;
/// The most tokens of prompts in a step that has decode too. More would only lengthen the wait between tokens.
const MOST_BESIDE_DECODE: usize = 1024;
/// A service exceeds its share of the memory sooner than it shrinks its context below this.
pub const USEFUL_CONTEXT: usize = 4096;
/// However small the batch, a service may keep two full contexts, so that one request need not evict all others.
const LEAST_CONTEXTS: usize = 2;
/// With no full attention, its blocks only index the prefix cache, and cost a few hundred bytes of the host's memory each.
const INDEX_BLOCKS: usize = 1 << 18;

pub struct Fit {
    pub context: usize,
    pub resources: Resources,
    pub has_shortcut: bool,
    /// Why the context is less than was wanted.
    pub warning: Option<String>,
    /// Whether the device has a part of each pool.
    has_pool: [bool; 2],
}

impl Fit {
    /// What two devices can both do. Each size is the lesser, so all that held of it on either device still does.
    pub fn and(self, other: Self) -> Self {
        let (a, b) = (self.resources, other.resources);
        // A device has no say in what it holds nothing of.
        let least = |[a, b]: [usize; 2], has: [bool; 2]| {
            if has[0] == has[1] {
                a.min(b)
            } else if has[0] {
                a
            } else {
                b
            }
        };
        let of_pools = |a: [usize; 2], b: [usize; 2]| {
            [0, 1].map(|it| least([a[it], b[it]], [self.has_pool[it], other.has_pool[it]]))
        };
        let step = Sizes {
            tokens: a.step.tokens.min(b.step.tokens),
            sequences: a.step.sequences.min(b.step.sequences),
            outputs: a.step.outputs.min(b.step.outputs),
            blocks: of_pools(a.step.blocks, b.step.blocks),
            table_entries: a.step.table_entries.min(b.step.table_entries),
            slots: least([a.step.slots, b.step.slots], [a.recurrent, b.recurrent]),
            longest: a.step.longest.min(b.step.longest),
            records: a.step.records.min(b.step.records),
            ..a.step
        };
        let resources = Resources {
            step,
            seats: a.seats.min(b.seats),
            blocks: of_pools(a.blocks, b.blocks),
            prefix_blocks: least([a.prefix_blocks, b.prefix_blocks], [self.has_pool[0], other.has_pool[0]]),
            beside_decode: a.beside_decode.min(b.beside_decode),
            recurrent: a.recurrent || b.recurrent,
            draft_slots: a.draft_slots.min(b.draft_slots),
            ..a
        };
        let has_pool = [0, 1].map(|pool| self.has_pool[pool] || other.has_pool[pool]);
        let (context, warning) =
            if other.context < self.context { (other.context, other.warning) } else { (self.context, self.warning) };
        Self { context, resources, has_shortcut: self.has_shortcut, warning, has_pool }
    }
}

struct Shares {
    step: Sizes,
    context: usize,
    /// In each pool.
    blocks: [usize; 2],
    /// What they were taken from.
    bytes: u64,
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
    /// See [`Speculation::recurrent_tokens`].
    recurrent_tokens: usize,
}

impl Budget {
    pub fn new(backend: &dyn Backend, limits: Limits, recurrent_tokens: usize) -> Result<Self> {
        // Other programs need the host's memory too, and a processor is bound by arithmetic at a smaller batch.
        let (share, tokens_each, default_batch) =
            if backend.uses_host_memory() { (0.25, TYPICAL_TOKENS, 32) } else { (0.9, usize::MAX, 256) };
        let free = limits.free_memory.map_or_else(|| backend.available_memory(), Ok)?;
        // A user who gives a budget may know that little else needs the memory.
        let most = free - HEADROOM_BYTES.min(free / 8);
        let (bytes, source, share, tokens_each) = match limits.max_memory {
            Some(bytes) if bytes <= most => (bytes, "the memory limit allows", 1.0, usize::MAX),
            Some(_) => (most, "the device can spare", 1.0, usize::MAX),
            None => (free.saturating_sub(HEADROOM_BYTES), "the device can spare", share, tokens_each),
        };
        let bytes = bytes.saturating_sub(limits.tower.bytes);
        let sequences = match limits.workload {
            Workload::Batch(sequences) => sequences,
            Workload::Service { sequences } => sequences.unwrap_or(default_batch),
        };
        let wanted = limits.context.unwrap_or(limits.model_context);
        let draft_rows = if recurrent_tokens > 0 { Prices::most_rows(backend) } else { 0 };
        Ok(Self { limits, wanted, bytes, source, share, tokens_each, sequences, draft_rows, recurrent_tokens })
    }

    pub fn largest_step(&self, vocabulary: usize) -> Sizes {
        self.step(self.sequences, self.limits.step_tokens, vocabulary)
    }

    /// The most that it may take.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Sizes the part that `programs` give the device with this index.
    pub fn fit(
        &self,
        plan: &Plan,
        vocabulary: usize,
        programs: &[LoweredStage],
        device: (usize, &dyn Backend),
    ) -> Result<Fit> {
        let (_, backend) = device;
        let costs = |has_shortcut| Costs::new(plan, programs, has_shortcut, self.limits.step_tokens, device);
        let [quick, plain] = [true, false].map(costs);
        let setup = &self.choose(vocabulary, &quick, &plain);
        let Setup { costs, seats, .. } = *setup;
        let serves = matches!(self.limits.workload, Workload::Service { .. });
        let Shares { step, context, blocks, bytes } =
            if serves { self.fit_service(setup) } else { self.fit_batch(setup) }?;
        if !costs.can_address(step) {
            let message = format!(
                "{}: this device cannot address the states or histories of {seats} sequences at once; use a smaller \
                 batch or context size",
                backend.info().kind
            );
            return Err(Error::DoesNotFit { message, remedies: &[Setting::Batch, Setting::Context] });
        }
        let table_entries = seats * context.div_ceil(BLOCK_TOKENS);
        let step = Sizes { blocks, table_entries, longest: context, ..step };
        // A prompt's token takes a processor far longer than a GPU, beside what a decode step takes anyway.
        let beside_decode =
            step.tokens.div_ceil(if backend.uses_host_memory() { 16 } else { 4 }).min(MOST_BESIDE_DECODE);
        let beside_decode = costs.streaming().map_or(beside_decode, |it| it.ample_tokens.min(step.tokens));
        let follows_load = backend.commits_memory_lazily() && self.limits.max_memory.is_none();
        let resources = Resources {
            step: costs.on_device(step),
            seats,
            drafting: None,
            vocabulary,
            blocks,
            window: plan.window,
            long_from: plan.long_from,
            adapters: plan.adapters,
            ngram_size: plan.ngram_size(),
            sight: Sight::of(&plan.inputs),
            prefix_blocks: if follows_load { PREFIX_TOKENS / BLOCK_TOKENS } else { usize::MAX },
            beside_decode,
            recurrent: costs.state > 0,
            draft_slots: self.draft_slots(seats),
            serves,
        };
        let warning = (context < self.wanted).then(|| {
            let (wanted, source, budget) = (self.wanted, self.source, megabytes(bytes));
            format!("the context is shrunk from {wanted} to {context} tokens, to fit the {budget} that {source}")
        });
        let has_pool = costs.block.map(|bytes| bytes > 0);
        Ok(Fit { context, resources, has_shortcut: costs.has_shortcut, warning, has_pool })
    }

    fn fit_batch(&self, setup: &Setup) -> Result<Shares> {
        let context = self.context(self.bytes, setup, setup.seats)?;
        Ok(Shares {
            step: setup.step,
            context,
            blocks: setup.costs.blocks_for(setup.seats, context),
            bytes: self.bytes,
        })
    }

    /// The pools hold at least one whole context, so the oldest sequence can always finish.
    fn fit_service(&self, setup: &Setup) -> Result<Shares> {
        let Setup { costs, seats, mut step, fixed, most_cache } = *setup;
        let least_context = self.limits.context.unwrap_or(self.wanted.min(USEFUL_CONTEXT));
        let bytes = self.service_bytes(costs).max(fixed + costs.cache(1, least_context)).min(self.bytes);
        let context = self.context(bytes, setup, 1)?;

        // The rest keeps more sequences and prefixes. States to go with those blocks may take up to half of it.
        let [one_context, one_window] = costs.blocks_for(1, context);
        let rest = (bytes - fixed).min(most_cache) - costs.cache(1, context);
        let for_batch = seats * context.min(self.tokens_each).div_ceil(BLOCK_TOKENS);
        let is_index = costs.block[CachePool::Full as usize] == 0;
        let addressable = if is_index { one_context + INDEX_BLOCKS } else { costs.most(Rows::Blocks(CachePool::Full)) };
        let wanted_blocks = for_batch.max(LEAST_CONTEXTS * one_context).min(addressable);
        // Short sequences need both pools alike. That of windows grows only until it has one for each running sequence,
        // and as many for conversations that may go on.
        let most_windows = costs.blocks_for(2 * seats, context)[1].min(costs.most(Rows::Blocks(CachePool::Window)));
        let pools = |blocks| [blocks, most_windows.min(one_window + blocks - one_context)];
        let more_slots =
            |blocks| usize::min(blocks / BLOCKS_PER_STATE, costs.most(Rows::Slots)).saturating_sub(step.slots);
        let mut blocks = pools(greatest(one_context, wanted_blocks, |blocks| {
            let more_cache = costs.of_blocks(pools(blocks)) - costs.cache(1, context);
            more_cache + (more_slots(blocks) as u64 * costs.state).min(rest / 2) <= rest
        }));
        let affordable_slots = (bytes - fixed - costs.of_blocks(blocks)).checked_div(costs.state).unwrap_or(0);
        step.slots += more_slots(blocks[0]).min(affordable_slots as usize);
        if is_index {
            blocks[0] = wanted_blocks;
        }
        Ok(Shares { step, context, blocks, bytes })
    }

    /// What a service takes in all, unless it needs more.
    fn service_bytes(&self, costs: &Costs) -> u64 {
        costs.weights + (self.bytes.saturating_sub(costs.weights) as f64 * self.share) as u64
    }

    /// Enough for one whole draft, and a guess for each of the other `sequences` up to a few. A larger batch gains more from
    /// the memory than from guesses.
    fn draft_slots(&self, sequences: usize) -> usize {
        (self.recurrent_tokens + sequences.min(RowClass::FEW / 2) - 1).min(self.draft_rows.saturating_sub(1))
    }

    /// The sizes of a step, with no cache yet.
    fn step(&self, sequences: usize, tokens: usize, vocabulary: usize) -> Sizes {
        let tokens = tokens.min(self.wanted * sequences);
        let tokens = tokens.max(sequences - 1 + self.limits.tower.unbroken_tokens.min(self.wanted));
        let (tokens, outputs, slots) = match self.limits.workload {
            Workload::Batch(_) => (tokens.max(sequences), sequences.max(SCORED_ROWS.min(tokens)), sequences),
            // A prompt must find room beside a full batch of decode. A sequence may read one state while it writes
            // another, and two conversations' states are kept beyond those.
            Workload::Service { .. } => {
                (tokens.max(sequences + SCORED_ROWS), sequences + SCORED_ROWS, 2 * sequences + 4)
            }
        };
        let slots = slots + self.draft_slots(sequences);
        let table_entries = sequences * self.wanted.div_ceil(BLOCK_TOKENS);
        // To the device, each drafted token is a sequence in decode, which borrows another's table.
        let sequences = sequences.max(self.draft_rows.min(sequences * (1 + Speculation::MAX_TOKENS)).min(outputs));
        let longest_history = vocabulary.min(self.wanted + Penalties::MAX_BIASES);
        let records = (sequences * longest_history).min(longest_history + sequences * TYPICAL_RECORDS);
        Sizes { tokens, sequences, outputs, slots, records, table_entries, ..Sizes::default() }
    }

    /// The context that so many `sequences` can each have in `bytes`.
    fn context(&self, mut bytes: u64, setup: &Setup, sequences: usize) -> Result<usize> {
        let Self { wanted, source, .. } = *self;
        let Setup { costs, fixed, most_cache, .. } = *setup;
        let longest = |fits: &dyn Fn(usize) -> bool| {
            BLOCK_TOKENS * greatest(0, wanted.div_ceil(BLOCK_TOKENS), |blocks| fits(blocks * BLOCK_TOKENS))
        };
        let addressable = longest(&|tokens| costs.can_address_blocks(costs.blocks_for(sequences, tokens)));
        if addressable < wanted {
            bytes = bytes.min(fixed + costs.cache(sequences, addressable));
        }
        // With no cache, any context fits if the rest does.
        let room = bytes.checked_sub(fixed).map(|room| room.min(most_cache));
        let fitting =
            longest(&|tokens| room.is_some_and(|room| costs.cache(sequences, tokens) <= room)).min(addressable);
        if fitting >= wanted {
            return Ok(wanted);
        }
        let budget = megabytes(bytes);
        if fitting > 0 && self.limits.context.is_none() {
            return Ok(fitting);
        }
        let (context, remedy, remedies): (_, _, &[_]) = match fitting {
            0 if matches!(self.limits.workload, Workload::Service { sequences: Some(2..) }) => (
                wanted.min(BLOCK_TOKENS),
                "use a smaller batch, a smaller model, or more memory".to_owned(),
                &[Setting::Batch, Setting::Memory],
            ),
            0 => (
                wanted.min(BLOCK_TOKENS),
                "use a smaller model, quantize it if it has floats, or give it more memory".into(),
                &[Setting::Quantization, Setting::Memory],
            ),
            _ => (wanted, format!("a context size of {fitting} would fit"), &[Setting::Context, Setting::CacheType]),
        };
        let needed = megabytes(fixed + costs.cache(sequences, context));
        let at_context = if costs.has_cache() { format!(" with a context of {context}") } else { String::new() };
        let message = format!("the model needs {needed} of memory{at_context}, and {source} {budget}; {remedy}");
        Err(Error::DoesNotFit { message, remedies })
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

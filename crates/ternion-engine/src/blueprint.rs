//! A plan fitted to a back end and a memory budget, before anything is allocated.

use ternion_plan::{
    ALIGNMENT, BLOCK_TOKENS, Backend, Lowered, NoFuse, Placement, Plan, Role, RowClass, Rows, Sizes, Stage, lower,
    place,
};

use crate::{Error, Penalties, Result};

/// Logits are computed for at most this many rows at once when scoring, since each row is as wide as the vocabulary.
const SCORED_ROWS: usize = 64;
/// Left to the driver, the kernels' workspaces and the rest of the process, when no budget is given.
const HEADROOM_BYTES: u64 = 256 << 20;

/// What a loaded model must be able to do.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The longest sequence that the model allows.
    pub model_context: usize,
    /// The longest sequence wanted. By default it is the model's, or as much of that as fits.
    pub context: Option<usize>,
    /// Sequences that run together.
    pub sequences: usize,
    /// Tokens in one step, or fewer, down to [`Self::STEP_TOKENS`], if memory is short. Longer prompts go in chunks.
    pub step_tokens: usize,
    /// The memory budget in bytes. By default it is what the device has free.
    pub max_memory: Option<u64>,
    /// The fused ops that must take their fallback.
    pub no_fuse: NoFuse,
}

impl Limits {
    /// Enough rows to keep most devices' multipliers busy.
    pub const STEP_TOKENS: usize = 512;
}

/// The bytes that a model needs on its device.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// Matrices and vectors.
    pub weights: u64,
    /// Activations, logits and step inputs.
    pub working: u64,
    /// Keys and values, with every sequence at full length.
    pub cache: u64,
    /// The recurrent state of every sequence, which does not grow with its length.
    pub states: u64,
}

impl Memory {
    /// All of it.
    pub fn total(&self) -> u64 {
        self.weights + self.working + self.cache + self.states
    }
}

/// `bytes` as users read it, such as `1178 MB`.
pub fn megabytes(bytes: u64) -> String {
    format!("{} MB", bytes.div_ceil(1_000_000))
}

/// One stage of the plan, lowered for one class of rows.
pub struct Routine {
    /// The stage.
    pub stage: Stage,
    /// The class.
    pub class: RowClass,
    /// Its ops and their kernels.
    pub steps: Vec<Lowered>,
    pub(crate) scratch: Placement,
}

/// Everything that is decided about a model before it is loaded.
pub struct Blueprint {
    /// Each stage for each class of rows that it can meet.
    pub routines: Vec<Routine>,
    /// The longest sequence.
    pub context: usize,
    /// The memory needed.
    pub memory: Memory,
    pub(crate) plan: Plan,
    pub(crate) capacity: Sizes,
}

impl Blueprint {
    /// Chooses kernels and sizes the cache. Refuses what `backend` cannot run, and what does not fit.
    pub fn new(mut plan: Plan, backend: &dyn Backend, limits: Limits) -> Result<Self> {
        let wanted = limits.context.unwrap_or(limits.model_context);
        if !(2..=limits.model_context).contains(&wanted) {
            let most = limits.model_context;
            return Err(Error::Request(format!("a context of {wanted} tokens is outside this model's 2 to {most}")));
        }
        let sequences = limits.sequences;
        let tokens = limits.step_tokens.min(wanted.saturating_mul(sequences)).max(sequences);
        let outputs = sequences.max(SCORED_ROWS.min(tokens));
        let records = sequences * plan.vocabulary.min(wanted.saturating_add(Penalties::MAX_BIASES));
        let mut capacity = Sizes { tokens, sequences, outputs, slots: sequences, records, ..Sizes::default() };

        let mut routines = Vec::new();
        for (stage, ops) in Stage::ALL.into_iter().zip(&plan.stages) {
            let rows = if stage == Stage::Body { tokens } else { outputs };
            for class in RowClass::ALL.into_iter().filter(|class| class.least() <= rows) {
                let steps = lower(&mut plan.graph, ops, class, backend, limits.no_fuse)?;
                let scratch = place(&plan.graph, steps.iter().map(|step| &step.op), capacity);
                routines.push(Routine { stage, class, steps, scratch });
            }
        }

        let mut memory = Memory {
            weights: plan.graph.weights().map(|weight| backend.packed_bytes(weight)).sum(),
            working: routines.iter().map(|routine| routine.scratch.bytes).max().unwrap_or(0),
            cache: 0,
            states: 0,
        };
        let mut block_bytes = 0;
        for (value, role) in plan.graph.values() {
            let bytes = capacity.bytes(*value).next_multiple_of(ALIGNMENT);
            match role {
                Role::Scratch => {}
                Role::Constant(_) => memory.weights += bytes,
                Role::Kept => match value.rows {
                    Rows::Blocks => block_bytes += value.row_bytes() as u64,
                    Rows::Slots => memory.states += bytes,
                    Rows::TableEntries => {}
                    Rows::Tokens | Rows::Sequences | Rows::Outputs | Rows::Records | Rows::One => {
                        memory.working += bytes
                    }
                },
            }
        }
        // Longer steps are only a little faster, and not worth much of the room for the cache.
        if tokens > Limits::STEP_TOKENS.max(sequences) && memory.working > budget(backend, &limits)?.0 / 16 {
            return Self::new(plan, backend, Limits { step_tokens: (tokens / 2).max(Limits::STEP_TOKENS), ..limits });
        }
        let attends = block_bytes > 0;
        if attends {
            block_bytes += plan.ports.batch.tables.row_bytes() as u64;
        }

        let context = fit_context(wanted, memory.total(), block_bytes, backend, &limits)?;
        capacity.blocks = if attends { context.div_ceil(BLOCK_TOKENS) * sequences } else { 0 };
        capacity.table_entries = capacity.blocks;
        memory.cache = capacity.blocks as u64 * block_bytes;
        Ok(Self { routines, context, memory, plan, capacity })
    }
}

/// The bytes that may be used, and what sets that limit.
fn budget(backend: &dyn Backend, limits: &Limits) -> Result<(u64, &'static str)> {
    let free = backend.available_memory()?;
    Ok(match limits.max_memory {
        Some(budget) if budget <= free => (budget, "--max-memory allows"),
        Some(_) | None => (free.saturating_sub(HEADROOM_BYTES), "the device can spare"),
    })
}

/// The context to run with, given the bytes needed besides the cache and for each of its blocks.
fn fit_context(wanted: usize, fixed: u64, block_bytes: u64, backend: &dyn Backend, limits: &Limits) -> Result<usize> {
    let (budget, limit) = budget(backend, limits)?;
    let bytes_per_block = block_bytes * limits.sequences as u64;
    // With no cache, any context fits if the rest does.
    let blocks = budget.checked_sub(fixed).map_or(0, |spare| spare.checked_div(bytes_per_block).unwrap_or(u64::MAX));
    let fitting = (blocks as usize).saturating_mul(BLOCK_TOKENS);
    if fitting >= wanted {
        return Ok(wanted);
    }
    let budget = megabytes(budget);
    if fitting > 0 && limits.context.is_none() {
        tracing::warn!("the context is shrunk from {wanted} to {fitting} tokens, to fit the {budget} that {limit}");
        return Ok(fitting);
    }
    let (context, remedy) = match fitting {
        0 => (wanted.min(BLOCK_TOKENS), "use a smaller model, --quantize if it has floats, or more memory".to_owned()),
        _ => (wanted, format!("a --ctx-size of {fitting} would fit")),
    };
    let needed = megabytes(fixed + context.div_ceil(BLOCK_TOKENS) as u64 * bytes_per_block);
    let at_context = if block_bytes == 0 { String::new() } else { format!(" with a context of {context}") };
    let message = format!("the model needs {needed} of memory{at_context}, and {limit} {budget}; {remedy}");
    Err(ternion_plan::Error::OutOfMemory(message).into())
}

//! Counts the bytes that a model takes on its device.

use std::collections::HashMap;

use ternion_plan::{ALIGNMENT, BLOCK_TOKENS, Backend, CachePool, Plan, Role, Rows, Sizes, Value};

use crate::program::Holdings;
use crate::{LoweredStage, Streaming};

/// What a sequence may hold of [`CachePool::Window`] beyond its window and its chunk: each of those two may end within
/// a block, a draft model may lag by one, and a draft may reach into another.
const SPARE_WINDOW_BLOCKS: usize = 4;

/// The bytes that a model needs on its device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    /// Matrices, vectors, and what a shortcut adds to them.
    pub weights: u64,
    /// Activations, logits, step inputs, and the room for weights that are streamed.
    pub working: u64,
    /// Keys and values.
    pub cache: u64,
    /// Recurrent states, which do not grow with a sequence's length.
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

/// What a model's parts take on one device, in bytes.
pub struct Costs<'a> {
    pub plan: &'a Plan,
    programs: Vec<&'a LoweredStage>,
    /// The device's place in their list, and the values that last there but for constants.
    device: usize,
    kept: Vec<Value>,
    /// Whether any device has each [`CachePool`].
    has_pool: [bool; 2],
    pub has_shortcut: bool,
    pub weights: u64,
    /// The part of `weights` that the heads' shortcuts add.
    pub shortcut: u64,
    /// In each [`CachePool`].
    pub block: [u64; 2],
    pub state: u64,
    /// The most tokens in a step, whatever the memory.
    step_tokens: usize,
    backend: &'a dyn Backend,
}

impl<'a> Costs<'a> {
    pub fn new(
        plan: &'a Plan,
        programs: &'a [LoweredStage],
        has_shortcut: bool,
        step_tokens: usize,
        (device, backend): (usize, &'a dyn Backend),
    ) -> Self {
        let holdings = Holdings::of(&plan.graph, programs, device);
        let programs: Vec<_> = programs.iter().filter(|program| has_shortcut || program.shortcut.is_none()).collect();
        let is_kept = |value: &Value| plan.graph.values()[value.id].1 == Role::Kept;
        let (kept, vectors): (Vec<_>, Vec<_>) = holdings.values.into_iter().partition(is_kept);
        let row_bytes = |rows| kept.iter().filter(|it| it.rows == rows).map(|it| it.row_bytes() as u64).sum();
        let vectors = vectors.iter().map(|vector| (vector.row_bytes() as u64).next_multiple_of(ALIGNMENT));
        // A draft head that shares the model's own shares its shortcut too.
        let of_program = |it: &&LoweredStage| {
            let shortcut = it.shortcut.as_ref().filter(|_| device == 0)?;
            Some((it.steps[shortcut.first_op].op.operands().weights[0].id, shortcut.bytes))
        };
        let shortcut = HashMap::<_, _>::from_iter(programs.iter().filter_map(of_program)).into_values().sum();
        let matrices = plan.graph.weights().filter(|weight| holdings.matrices[weight.id]);
        let weights = matrices.map(|it| backend.packed_bytes(it)).chain(vectors).chain([shortcut]).sum();
        let block = CachePool::ALL.map(|pool| row_bytes(Rows::Blocks(pool)));
        let state = row_bytes(Rows::Slots);
        let is_in = |pool, value: &Value| value.rows == Rows::Blocks(pool) && is_kept(value);
        let has_pool = CachePool::ALL.map(|pool| plan.graph.values().iter().any(|(value, _)| is_in(pool, value)));
        Self {
            plan,
            programs,
            device,
            kept,
            has_pool,
            has_shortcut,
            weights,
            shortcut,
            block,
            state,
            step_tokens,
            backend,
        }
    }

    pub fn streaming(&self) -> Option<&Streaming> {
        self.programs.iter().find_map(|program| program.streaming.as_ref())
    }

    /// The most of `rows` that a kernel can address, in the widest value that has them.
    pub fn most(&self, rows: Rows) -> usize {
        let widths = self.plan.graph.values().iter().filter(|(it, _)| it.rows == rows).map(|(it, _)| it.row_bytes());
        widths.max().map_or(usize::MAX, |widest| (self.backend.largest_value() / widest as u64) as usize)
    }

    pub fn can_address(&self, step: Sizes) -> bool {
        step.slots <= self.most(Rows::Slots) && step.records <= self.most(Rows::Records)
    }

    pub fn can_address_blocks(&self, blocks: [usize; 2]) -> bool {
        CachePool::ALL.into_iter().all(|pool| blocks[pool as usize] <= self.most(Rows::Blocks(pool)))
    }

    pub fn memory(&self, sizes: Sizes) -> Memory {
        self.memory_at(self.on_device(sizes))
    }

    /// Likewise, for the sizes that the device has.
    pub fn memory_at(&self, sizes: Sizes) -> Memory {
        let kept = self.kept.iter().copied().filter(|value| !matches!(value.rows, Rows::Blocks(_) | Rows::Slots));
        let scratch =
            self.programs.iter().map(|program| program.scratch(&self.plan.graph, self.device, sizes).bytes).max();
        let own = self.programs.iter().filter(|program| program.uses(self.device));
        let workspaces = own.map(|it| self.backend.workspace_bytes(&mut it.ops_on(self.device), it.class, sizes));
        let borrowed = self.streaming().filter(|it| it.borrower == self.device).map(|it| it.bytes);
        Memory {
            weights: self.weights,
            working: kept
                .map(|value| sizes.bytes(value).next_multiple_of(ALIGNMENT))
                .chain(scratch)
                .chain(workspaces)
                .chain(borrowed)
                .sum(),
            cache: self.of_blocks(sizes.blocks),
            states: sizes.slots as u64 * self.state,
        }
    }

    /// `sizes` has room for the tables of one pool. A pool that no layer uses has no blocks on the device, and no tables.
    pub fn on_device(&self, sizes: Sizes) -> Sizes {
        let is_used = self.has_pool.map(usize::from);
        let blocks = [0, 1].map(|pool| is_used[pool] * sizes.blocks[pool]);
        Sizes { blocks, table_entries: (is_used[0] + is_used[1]) * sizes.table_entries, ..sizes }
    }

    pub fn has_cache(&self) -> bool {
        self.block != [0; 2]
    }

    pub fn of_blocks(&self, blocks: [usize; 2]) -> u64 {
        blocks[0] as u64 * self.block[0] + blocks[1] as u64 * self.block[1]
    }

    /// The most blocks of each pool that so many `sequences` of so many `tokens` hold at once.
    pub fn blocks_for(&self, sequences: usize, tokens: usize) -> [usize; 2] {
        let whole = sequences * tokens.div_ceil(BLOCK_TOKENS);
        let sliding = |window: usize| {
            sequences * (window.div_ceil(BLOCK_TOKENS) + SPARE_WINDOW_BLOCKS) + self.step_tokens.div_ceil(BLOCK_TOKENS)
        };
        [whole, self.plan.window.map_or(0, sliding).min(whole)]
    }

    /// The bytes of those blocks.
    pub fn cache(&self, sequences: usize, tokens: usize) -> u64 {
        self.of_blocks(self.blocks_for(sequences, tokens))
    }
}

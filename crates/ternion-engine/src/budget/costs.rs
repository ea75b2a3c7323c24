//! Counts the bytes that a model takes on its device.

use ternion_plan::{ALIGNMENT, BLOCK_TOKENS, Backend, Plan, Role, Rows, Sizes, Stage};

use crate::{Model, Routine};

/// The bytes that a model needs on its device.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// Matrices, vectors, and the screen of the head.
    pub weights: u64,
    /// Activations, logits and step inputs.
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

/// What a model's parts take, in bytes.
pub struct Costs<'a> {
    pub plan: &'a Plan,
    routines: Vec<&'a Routine>,
    pub has_screen: bool,
    pub weights: u64,
    /// The part of `weights` that is the heads' screens.
    pub screen: u64,
    pub block: u64,
    pub state: u64,
    backend: &'a dyn Backend,
}

impl<'a> Costs<'a> {
    pub fn new(plan: &'a Plan, routines: &'a [Routine], has_screen: bool, backend: &'a dyn Backend) -> Self {
        let routines: Vec<_> = routines.iter().filter(|routine| has_screen || routine.stage != Stage::Screen).collect();
        let values = || plan.graph.values().iter();
        let row_bytes = |rows| values().filter(|(it, _)| it.rows == rows).map(|(it, _)| it.row_bytes() as u64).sum();
        let vectors = values().filter(|(_, role)| matches!(role, Role::Constant(_)));
        let vectors = vectors.map(|(vector, _)| (vector.row_bytes() as u64).next_multiple_of(ALIGNMENT));
        let screen_of = |model| {
            let mut steps = routines.iter().filter(|it| it.model == model).flat_map(|routine| &routine.steps);
            steps.find(|it| it.op.is_shortcut()).map_or(0, |head| backend.screen_bytes(head.op.operands().weights[0]))
        };
        let screen = screen_of(Model::Main) + screen_of(Model::Draft);
        let weights = plan.graph.weights().map(|it| backend.packed_bytes(it)).chain(vectors).chain([screen]).sum();
        let (block, state) = (row_bytes(Rows::Blocks), row_bytes(Rows::Slots));
        Self { plan, routines, has_screen, weights, screen, block, state, backend }
    }

    /// The most of `rows` that a kernel can address, in the widest value that has them.
    pub fn most(&self, rows: Rows) -> usize {
        let widths = self.plan.graph.values().iter().filter(|(it, _)| it.rows == rows).map(|(it, _)| it.row_bytes());
        widths.max().map_or(usize::MAX, |widest| (self.backend.largest_value() / widest as u64) as usize)
    }

    pub fn can_address(&self, step: Sizes) -> bool {
        step.slots <= self.most(Rows::Slots) && step.records <= self.most(Rows::Records)
    }

    /// The bytes of the largest cache that the kernels can address.
    pub fn largest_cache(&self) -> u64 {
        self.block.saturating_mul(self.most(Rows::Blocks) as u64)
    }

    pub fn memory(&self, sizes: Sizes) -> Memory {
        let sizes = self.on_device(sizes);
        let kept = self.plan.graph.values().iter().filter(|(_, role)| *role == Role::Kept).map(|&(value, _)| value);
        let kept = kept.filter(|value| ![Rows::Blocks, Rows::Slots].contains(&value.rows));
        let scratch = self.routines.iter().map(|routine| routine.scratch(self.plan, sizes).bytes).max();
        let workspaces = self.routines.iter().map(|routine| {
            self.backend.workspace_bytes(&mut routine.steps.iter().map(|step| &step.op), routine.class, sizes)
        });
        Memory {
            weights: self.weights,
            working: kept
                .map(|value| sizes.bytes(value).next_multiple_of(ALIGNMENT))
                .chain(scratch)
                .chain(workspaces)
                .sum(),
            cache: sizes.blocks as u64 * self.block,
            states: sizes.slots as u64 * self.state,
        }
    }

    /// A model with no attention has no blocks on the device, and so no tables of them.
    pub fn on_device(&self, sizes: Sizes) -> Sizes {
        if self.block == 0 { Sizes { blocks: 0, table_entries: 0, ..sizes } } else { sizes }
    }

    /// The keys and values of one sequence.
    pub fn cache(&self, tokens: usize) -> u64 {
        tokens.div_ceil(BLOCK_TOKENS) as u64 * self.block
    }
}

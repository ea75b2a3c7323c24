//! A plan fitted to a back end and a memory budget, before anything is allocated.

use std::mem::take;

use ternion_plan::{Backend, Lowered, Mask, NoFuse, Placement, Plan, RowClass, Sizes, Stage, lower, place};

use crate::budget::{Budget, Fit};
use crate::scheduler::Resources;
use crate::speculation::{DraftModel, Drafting, Odds, Prices};
use crate::{Error, Memory, Model, Result, Speculation};

/// How a model's requests share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    /// This many sequences, each with room for the whole context. Prompts go before decode, and nothing is kept from
    /// one request for the next, so a request alone always gives the same bits.
    Batch(usize),
    /// Requests come and go. They share one pool of blocks and a prefix cache, and prompts run beside decode.
    Service {
        /// The most that run together. By default the memory budget decides.
        sequences: Option<usize>,
    },
}

/// What a loaded model must be able to do.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The longest sequence that the model allows.
    pub model_context: usize,
    /// The longest sequence wanted. By default it is the model's, or as much of that as fits.
    pub context: Option<usize>,
    /// How requests share the model.
    pub duty: Duty,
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
    /// The most sequences that may run together.
    pub const MAX_SEQUENCES: usize = 1024;

    fn check(&self) -> Result<()> {
        let (context, most) = (self.context.unwrap_or(self.model_context), self.model_context);
        if !(2..=most).contains(&context) {
            let message = format!("a context of {context} tokens is outside this model's 2 to {most}");
            return Err(Error::request("context", message));
        }
        if let Duty::Batch(count) | Duty::Service { sequences: Some(count) } = self.duty
            && !(1..=Self::MAX_SEQUENCES).contains(&count)
        {
            let message = format!("a batch has from 1 to {} sequences, not {count}", Self::MAX_SEQUENCES);
            return Err(Error::request("batch", message));
        }
        Ok(())
    }
}

/// One stage of the plan, lowered for one class of rows.
pub struct Routine {
    /// Whose plan it is.
    pub model: Model,
    /// The stage.
    pub stage: Stage,
    /// The class.
    pub class: RowClass,
    /// Its ops and their kernels.
    pub steps: Vec<Lowered>,
}

impl Routine {
    pub(crate) fn scratch(&self, plan: &Plan, capacity: Sizes) -> Placement {
        place(&plan.graph, self.steps.iter().map(|step| &step.op), capacity)
    }
}

/// Whether steps within `capacity` can give `stage` this class of rows.
pub fn can_meet(stage: Stage, class: RowClass, capacity: Sizes) -> bool {
    class.least() <= if stage == Stage::Body { capacity.tokens } else { capacity.outputs }
}

/// Everything that is decided about a model before it is loaded.
pub struct Blueprint {
    /// Each stage for each class of rows that it can meet.
    pub routines: Vec<Routine>,
    /// The longest sequence.
    pub context: usize,
    /// The memory needed.
    pub memory: Memory,
    /// Its graph has the draft model's values and matrices too.
    pub(crate) plan: Plan,
    /// Of each [`Model`].
    pub(crate) masks: Vec<Mask>,
    pub(crate) resources: Resources,
}

impl Blueprint {
    /// Chooses kernels and sizes the cache. Refuses what `backend` cannot run, and what does not fit.
    pub fn new(plan: Plan, backend: &dyn Backend, limits: Limits) -> Result<Self> {
        Self::speculating(plan, Speculation::default(), backend, limits)
    }

    /// Likewise, with drafts. A draft model has its part of every block of the cache, so the two share all bookkeeping.
    pub fn speculating(
        mut plan: Plan,
        speculation: Speculation,
        backend: &dyn Backend,
        limits: Limits,
    ) -> Result<Self> {
        limits.check()?;
        let mut speculation = speculation.suited_to(&plan)?;
        let budget = Budget::new(backend, limits, speculation.is_on())?;
        let (largest, mut draft) = (budget.largest_step(plan.vocabulary), speculation.draft_model.take());
        draft.iter_mut().for_each(|draft| plan.graph = take(&mut draft.graph));
        let (mut routines, mut masks) = (Vec::new(), vec![plan.mask]);
        masks.extend(draft.as_ref().map(|draft| draft.mask));
        let models = [(Model::Main, &plan.stages)].into_iter().chain(draft.iter().map(|it| (Model::Draft, &it.stages)));
        for (model, stages) in models {
            let is_used = |stage| model == Model::Main || ![Stage::Mask, Stage::Score].contains(&stage);
            for (stage, ops) in Stage::ALL.into_iter().zip(stages).filter(|&(stage, _)| is_used(stage)) {
                for class in RowClass::ALL.into_iter().filter(|&class| can_meet(stage, class, largest)) {
                    let steps = lower(&mut plan.graph, ops, class, backend, limits.no_fuse)?;
                    // The other stages are a better fallback for the screen than its own.
                    if stage != Stage::Screen || steps.iter().any(|step| step.op.is_shortcut()) {
                        routines.push(Routine { model, stage, class, steps });
                    }
                }
            }
        }
        let Fit { context, memory, mut resources, has_screen } = budget.fit(&plan, &routines, backend)?;
        if !has_screen && routines.iter().any(|routine| routine.stage == Stage::Screen) {
            tracing::info!("memory is short, so the head has no screen");
            routines.retain(|routine| routine.stage != Stage::Screen);
        }
        routines.retain(|routine| can_meet(routine.stage, routine.class, resources.step));

        let prices = |model| Prices::of(model, &routines, backend);
        resources.drafting = (speculation.prompt_lookup || draft.is_some()).then(|| Drafting {
            looks_up: speculation.prompt_lookup,
            model: draft.map(|draft| DraftModel { vocabulary: draft.vocabulary, prices: prices(Model::Draft) }),
            fixed_tokens: speculation.draft_tokens,
            rows: Prices::most_rows(backend).min(resources.step.sequences),
            prices: prices(Model::Main),
        });
        let break_even = resources.drafting.filter(|it| it.fixed_tokens.is_none()).and_then(|it| it.break_even());
        if break_even.is_some_and(|chance| chance >= Odds::OF_MODEL.chance()) {
            tracing::warn!(
                "the draft model is too slow beside this one to save time, and will not draft; choose a smaller one"
            );
        }
        Ok(Self { routines, context, memory, plan, masks, resources })
    }

    /// The most sequences that run together.
    pub fn max_batch(&self) -> usize {
        self.resources.seats
    }
}

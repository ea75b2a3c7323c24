//! A plan fitted to its devices and their memory, before anything is allocated.

use std::mem::take;

use ternion_plan::{Backend, Ending, Mask, NoFuse, OptionalInputs, Plan, Stage};

use crate::program::can_meet;
use crate::scheduler::Resources;
use crate::speculation::{DraftKind, DraftModel, Drafting, Prices};
use crate::spread::{Arranged, DeviceBudget, Portion, Problem, Spill};
use crate::{Error, LoweredStage, Memory, Model, Result, Speculation};

/// How a model's requests share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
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
    pub workload: Workload,
    /// Tokens in one step, or fewer, down to [`Self::STEP_TOKENS`], if memory is short. Longer prompts go in chunks.
    pub step_tokens: usize,
    /// The memory budget in bytes. By default it is what the device has free.
    pub max_memory: Option<u64>,
    /// The bytes that count as free on the device, where other models come and go. By default the device is asked.
    pub free_memory: Option<u64>,
    /// The fused ops that must take their fallback.
    pub no_fuse: NoFuse,
    /// What a vision tower asks of it.
    pub tower: TowerNeeds,
}

/// What a language model must leave room for, if it has a vision tower.
#[derive(Clone, Copy, Debug, Default)]
pub struct TowerNeeds {
    /// Of the first device's budget.
    pub bytes: u64,
    /// The most tokens of an image that must share a step, even beside a full batch.
    pub unbroken_tokens: usize,
}

impl Limits {
    /// Enough rows to keep most devices' multipliers busy.
    pub const STEP_TOKENS: usize = 512;
    /// The most sequences that may run together.
    pub const MAX_SEQUENCES: usize = 1024;

    pub(crate) fn check(&self) -> Result<()> {
        let context = self.context.unwrap_or(self.model_context);
        let most = self.model_context;
        if !(2..=most).contains(&context) {
            let message = format!("a context of {context} tokens is outside this model's 2 to {most}");
            return Err(Error::request("context", message));
        }
        if let Workload::Batch(count) | Workload::Service { sequences: Some(count) } = self.workload
            && !(1..=Self::MAX_SEQUENCES).contains(&count)
        {
            let message = format!("a batch has from 1 to {} sequences, not {count}", Self::MAX_SEQUENCES);
            return Err(Error::request("batch", message));
        }
        Ok(())
    }
}

/// Refuses a plan that cannot generate from tokens and images alone.
fn logits_of(plan: &Plan) -> Result<Mask> {
    let OptionalInputs { given_embeddings, coordinates, horizons, token_types, unpooled, patches } = plan.inputs;
    let suits_images = coordinates.is_none_or(|it| it.width == 3)
        && (given_embeddings.is_some() || coordinates.or(horizons).is_none());
    match plan.ending {
        Ending::Logits(mask) if suits_images && token_types.or(unpooled).or(patches).is_none() => Ok(mask),
        Ending::Logits(_) => Err(Error::request("model", "this model needs other inputs than tokens and images")),
        Ending::HiddenStates(_) | Ending::Pooled(_) => {
            Err(Error::request("model", "this model does not generate text"))
        }
    }
}

/// Everything that is decided about a model before it is loaded.
pub struct Blueprint {
    /// Each stage for each class of rows that it can meet.
    pub programs: Vec<LoweredStage>,
    /// The longest sequence.
    pub context: usize,
    /// The memory needed on the first device.
    pub memory: Memory,
    /// Why the context is less than the model's, if memory is the cause.
    pub warning: Option<String>,
    /// What each device has, in their order.
    pub portions: Vec<Portion>,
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
    pub fn speculating(plan: Plan, speculation: Speculation, backend: &dyn Backend, limits: Limits) -> Result<Self> {
        Self::spread(plan, speculation, &[DeviceBudget::within(backend, limits)], Spill::default(), limits)
    }

    /// Likewise, over `devices`, whose budgets replace that of `limits`. If the last is the CPU, it gets only what the others
    /// cannot hold, unless `spill` says otherwise. A draft model is on the first.
    pub fn spread(
        mut plan: Plan,
        mut speculation: Speculation,
        devices: &[DeviceBudget<'_>],
        spill: Spill,
        limits: Limits,
    ) -> Result<Self> {
        limits.check()?;
        let recurrent_tokens = speculation.recurrent_tokens();
        let mask = logits_of(&plan)?;
        let mut draft = speculation.draft_model.take();
        let draft_mask = draft.as_ref().map(logits_of).transpose()?;
        let kind = draft.as_ref().map(DraftKind::of);
        if let Some(draft) = &mut draft {
            if !draft.ngrams.is_empty() {
                let why = "a model with n-gram embeddings cannot be a draft model, whose guesses stay on its device";
                return Err(ternion_plan::Error::Invalid(why.into()).into());
            }
            plan.graph = take(&mut draft.graph);
            // A borrowing head looks from the position before the newest token's.
            plan.window = draft.window.map(|window| window + usize::from(kind == Some(DraftKind::BorrowingHead)));
            plan.long_from = draft.long_from;
            plan.stages[Stage::Follow as usize] = take(&mut draft.stages[Stage::Follow as usize]);
        }
        let vocabulary = mask.logits.width;
        let problem = Problem { plan: &plan, draft: draft.as_ref(), devices, limits, recurrent_tokens, vocabulary };
        let Arranged { plan, mut programs, fit, portions } = problem.solve(spill)?;
        let (context, mut resources, backend) = (fit.context, fit.resources, devices[0].backend);
        if !fit.has_shortcut && programs.iter().any(|program| program.shortcut.is_some()) {
            tracing::info!("memory is short, so the head takes no shortcut");
            programs.retain(|program| program.shortcut.is_none());
        }
        programs.retain(|program| can_meet(program.stage, program.class, resources.step));

        // The device that is slowest at arithmetic sets the pace.
        let used = devices.iter().zip(&portions).filter(|(_, portion)| portion.computes()).map(|(it, _)| it.backend);
        let backend = used.min_by_key(|&backend| Prices::most_rows(backend)).unwrap_or(backend);
        let prices = |model| Prices::of(model, &programs, backend);
        let model =
            |(kind, mask): (_, Mask)| DraftModel { kind, vocabulary: mask.logits.width, prices: prices(Model::Draft) };
        resources.drafting = (recurrent_tokens > 0).then(|| Drafting {
            looks_up: speculation.prompt_lookup,
            model: kind.zip(draft_mask).map(model),
            fixed_tokens: speculation.draft_tokens,
            rows: Prices::most_rows(backend).min(resources.step.sequences),
            guesses: if resources.recurrent { resources.draft_slots } else { usize::MAX },
            prices: prices(Model::Main),
        });
        let break_even = resources.drafting.filter(|it| it.fixed_tokens.is_none()).and_then(|it| it.break_even());
        if kind.zip(break_even).is_some_and(|(kind, chance)| !kind.is_head() && chance >= kind.prior()) {
            tracing::warn!(
                "the draft model is too slow beside this one to save time, and will not draft; choose a smaller one"
            );
        }
        let masks = [mask].into_iter().chain(draft_mask).collect();
        Ok(Self {
            programs,
            context,
            memory: portions[0].memory,
            warning: fit.warning,
            portions,
            plan,
            masks,
            resources,
        })
    }

    /// The most sequences that run together.
    pub fn max_batch(&self) -> usize {
        self.resources.seats
    }

    /// Whether it has a draft model or a draft head.
    pub fn has_drafter(&self) -> bool {
        self.masks.len() > 1
    }

    /// The most tokens that one view of an image may have.
    pub fn longest_image_run(&self) -> usize {
        self.resources.longest_image_run()
    }
}

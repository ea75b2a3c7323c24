//! What guesses a model's tokens: a draft model that was named, or the model's own draft head if there is room for it.

use ternion_engine::{Limits, Speculation, Workload};
use ternion_formats::{Quantizer, Weights};
use ternion_models::{Checkpoint, DraftHead, ModelConfig};
use ternion_plan::{Backend, Builder, Plan, WeightSource};
use ternion_service::Prompter;

use super::progress;
use super::spread::Planned;
use super::vocabulary::{check_shared, open_prompter};
use crate::download::DRAFT_CHECKS;
use crate::{Error, ModelBuilder, Result};

/// Below this, a larger batch is worth more than a draft head or a vision tower.
pub(super) const USEFUL_BATCH: usize = 8;

pub(crate) enum Drafter {
    Model(Box<Checkpoint>),
    /// A head that was named.
    Head(DraftHead),
    /// One that came with the model.
    OwnHead(DraftHead),
}

impl Drafter {
    /// See [`Weights::outline`].
    #[cfg(feature = "cli")]
    pub fn outline(&mut self) {
        match self {
            Self::Model(checkpoint) => checkpoint.weights.outline(),
            Self::Head(head) | Self::OwnHead(head) => head.weights.iter_mut().for_each(|weights| weights.outline()),
        }
    }
}

impl ModelBuilder {
    /// `prompter` is that of `main`, if it has been opened.
    pub(crate) fn open_drafter(
        &mut self,
        main: &Checkpoint,
        prompter: Option<&Prompter>,
        backend: &dyn Backend,
    ) -> Result<Option<Drafter>> {
        let Some(name) = self.draft_model.clone() else {
            return Ok(self.draft_head.then(|| own_head(main)).flatten().map(Drafter::OwnHead));
        };
        let path = self.locate_with(DRAFT_CHECKS, &name, backend)?;
        if let Some(head) = DraftHead::open(&path, main).map_err(Error::model)? {
            return Ok(Some(Drafter::Head(head)));
        }
        let draft = Checkpoint::open(&path).map_err(Error::model)?;
        match prompter {
            Some(prompter) => check_shared(main, prompter.tokenizer(), &draft),
            None => check_shared(main, open_prompter(main)?.tokenizer(), &draft),
        }?;
        Ok(Some(Drafter::Model(draft.into())))
    }

    /// The model is recorded alone only where that plan is needed, since a head records it again. See [`Self::with_weights`] for
    /// `loaded` and `check`.
    pub(super) fn plan_with_drafter(
        &self,
        (config, weights, loaded): (&ModelConfig, &dyn Weights, &dyn WeightSource),
        drafter: Option<&Drafter>,
        check: &dyn Fn() -> Result<()>,
        backend: &dyn Backend,
        limits: Limits,
    ) -> Result<Planned> {
        let record_alone = || -> Result<Plan> {
            let builder = self.plan_builder(Builder::default());
            let mut plan = ternion_models::record_on(builder, config, loaded).map_err(Error::plan)?;
            self.follow_progress(&mut plan);
            check().map(|()| plan)
        };
        let for_share = self.share.map(|_| record_alone()).transpose()?;
        let share = self.share.zip(for_share.as_ref());
        let limits = share.map_or(limits, |(share, plan)| share.of_generator(plan, backend, limits));
        let alone = || for_share.map_or_else(record_alone, Ok);
        let spread = |plan, draft_model| {
            let Self { prompt_lookup, draft_tokens, .. } = *self;
            self.spread(plan, Speculation { prompt_lookup, draft_model, draft_tokens }, backend, limits)
        };
        let with_head = |head, is_optional| {
            let [plan, head] = self.record_with_head((config, weights, loaded), head, is_optional, check)?;
            spread(plan, Some(head))
        };
        let sizes_batch = matches!(limits.workload, Workload::Service { sequences: None });
        let needs_drafter = self.draft_tokens.is_some() && !self.prompt_lookup;
        match drafter {
            None if needs_drafter && self.share.is_none() => Err(Error::misuse(
                "--draft-tokens needs --prompt-lookup, --draft-model, or a model that has a draft head",
            )),
            None => spread(alone()?, None),
            Some(Drafter::Model(draft)) => {
                let plan = alone()?;
                let builder = self.plan_builder(Builder::beside(&plan));
                let record = |weights: &dyn WeightSource| ternion_models::record_on(builder, &draft.config, weights);
                let draft = self.record(&draft.config, &*draft.weights, &[], record)?;
                spread(plan, Some(draft))
            }
            Some(Drafter::Head(head)) => with_head(head, false),
            Some(Drafter::OwnHead(head)) if needs_drafter => with_head(head, false),
            Some(Drafter::OwnHead(head)) => match with_head(head, true) {
                Ok(it) if it.blueprint.warning.is_none() && it.devices() == 1 && !sizes_batch => Ok(it),
                with_head => Ok(unless_it_costs(with_head, spread(alone()?, None)?)),
            },
        }
    }

    /// `loaded` is the model's `weights` as they will be loaded. A head that `is_optional` must not fail later, with the model.
    fn record_with_head(
        &self,
        (config, weights, loaded): (&ModelConfig, &dyn Weights, &dyn WeightSource),
        head: &DraftHead,
        is_optional: bool,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<[Plan; 2]> {
        let own = head.weights.as_deref().unwrap_or(weights);
        let quantizer = self.quantizer(own, head.tied_head);
        quantizer.iter().filter(|_| is_optional).for_each(Quantizer::check_at_once);
        let of_head: &dyn WeightSource = if let Some(quantizer) = &quantizer { quantizer } else { own };
        // It counts the model's matrices, so it comes before the head can fail and have the model recorded again.
        let mut checked = Ok(());
        let beside = |plan: &mut Plan| {
            checked = check();
            self.follow_progress(plan);
            self.plan_builder(Builder::beside(plan))
        };
        let plans = head.record((self.plan_builder(Builder::default()), config, loaded), beside, of_head);
        let plans = checked.and(plans.map_err(Error::plan))?;
        head.weights.iter().try_for_each(|weights| weights.check_unused()).map_err(Error::model)?;
        Ok(plans)
    }

    fn follow_progress(&self, plan: &mut Plan) {
        self.on_load.iter().for_each(|listener| progress::follow(&mut plan.graph, listener.clone()));
    }
}

/// The one within the checkpoint, or else the one that was published beside its GGUF file.
fn own_head(main: &Checkpoint) -> Option<DraftHead> {
    DraftHead::within(&main.config, &*main.weights).or_else(|| {
        let path = ternion_hub::find_draft_head(&main.path).filter(|_| main.path.is_file())?;
        DraftHead::open(&path, main).inspect_err(|why| tracing::warn!("the draft head is left out: {why}")).ok()?
    })
}

/// A model's own head must cost it neither context nor another device. It may cost a server part of a large batch.
fn unless_it_costs(with_head: Result<Planned>, mut without: Planned) -> Planned {
    let batch = without.blueprint.max_batch();
    let left_out = match with_head {
        Ok(it) if it.devices() > without.devices() => ", since with it the model would need another device".into(),
        Ok(it) if displaces_layers(&it, &without) => ", since it would take the place of too many layers".into(),
        Ok(it) if it.blueprint.max_batch() < batch.min(USEFUL_BATCH) => {
            format!("; a batch of {} would leave room for it", it.blueprint.max_batch())
        }
        Ok(it) if it.blueprint.context < without.blueprint.context => {
            format!("; a context size of {} would leave room for it", it.blueprint.context)
        }
        Ok(mut it) => {
            let lesser = it.blueprint.max_batch();
            let note = format!("the draft head leaves room for a batch of {lesser}; without it, that would be {batch}");
            it.note = (lesser < batch).then_some(note);
            return it;
        }
        Err(why) => format!(", since with it {why}"),
    };
    without.note = Some(format!("the draft head is left out{left_out}"));
    without
}

/// Whether the first device would lose more than an eighth of all the layers, or of their experts.
fn displaces_layers(with_head: &Planned, without: &Planned) -> bool {
    let [with_head, without] = [with_head, without].map(|it| &it.blueprint.portions);
    let layers: usize = without.iter().map(|it| it.layers).sum();
    let (before, after) = (&without[0], &with_head[0]);
    before.layers > after.layers + layers / 8 || before.expert_layers > after.expert_layers + layers / 8
}

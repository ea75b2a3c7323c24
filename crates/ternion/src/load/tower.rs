//! Where a model's vision tower finds room. It is only sized here, and is loaded for the first image.
//!
//! Unless the user insists on it, a tower costs a text no context. It goes where the first device has room to spare, or else to another
//! device. Only failing those does it shorten a context that stays long.

use ternion_engine::{Encoder, EncoderBlueprint, Limits, TowerNeeds, USEFUL_CONTEXT, Workload, megabytes};
use ternion_models::{Checkpoint, ModelConfig, TowerSpec, VisionTower};
use ternion_plan::{Backend, Plan};
use ternion_service::{Loader, Prompter, Vision};

use super::drafter::USEFUL_BATCH;
use super::share::ROOMY_CONTEXT;
use super::spread::Planned;
use super::steps::rounding;
use crate::routing::{self, SelfCheck};
use crate::{Device, DeviceChoice, Error, ErrorKind, ModelBuilder, Result};

/// Where memory is short, an image may have only so many tokens.
const FEWER_TOKENS: [usize; 2] = [4096, 1024];

/// A checkpoint's tower, with its pass recorded.
pub(crate) struct Tower {
    /// Its images are within any limit that the user set.
    spec: TowerSpec,
    plan: Plan,
}

/// A tower that has been sized, and has taken no memory yet.
#[derive(Clone)]
pub(crate) struct PlannedTower {
    pub spec: TowerSpec,
    /// Its place among the devices that the model may be given.
    pub index: usize,
    pub device: Device,
    pub bytes: u64,
    plan: Plan,
    limits: Limits,
}

/// Plans the language model of this config, beside a tower with these needs.
pub(super) type PlanModel<'a> = &'a dyn Fn(&ModelConfig, TowerNeeds) -> Result<Planned>;

impl ModelBuilder {
    /// That of `checkpoint`, or why it takes no images. That is an error only if the user asked for them.
    pub(crate) fn open_tower(
        &self,
        checkpoint: &mut Checkpoint,
        prompter: Option<&Prompter>,
    ) -> Result<Result<Tower, String>> {
        if self.vision == Some(false) {
            return Ok(Err("this model was loaded to read only text".into()));
        }
        let beside = || ternion_hub::find_mmproj(&checkpoint.path).filter(|_| checkpoint.path.is_file());
        if let Some(path) = self.mmproj.clone().or_else(beside) {
            checkpoint.use_mmproj(&path);
        }
        let record = |tower: VisionTower| {
            let placeholder = &tower.spec.markup().placeholder;
            if prompter.is_some_and(|it| it.tokenizer().token_id(placeholder).is_none()) {
                return Err(format!("the tokenizer has no `{placeholder}`"));
            }
            let spec = tower.spec.limited_to(self.max_image_tokens.unwrap_or(usize::MAX));
            Ok(Tower { plan: tower.record().map_err(|why| why.to_string())?, spec })
        };
        let tower = match checkpoint.tower.take().map(|it| it.map_err(|why| why.to_string()).and_then(record)) {
            Some(tower) => {
                tower.map_err(|why| format!("this model reads only text, since its vision tower cannot be used: {why}"))
            }
            None if checkpoint.path.is_file() => {
                Err("this model reads only text: no mmproj file beside it has a vision tower for it".into())
            }
            None => Err("this model reads only text: it has no vision tower that Ternion runs".into()),
        };
        let is_needed = self.mmproj.is_some() || self.vision == Some(true) && self.share.is_none();
        tower.map(Ok).or_else(|why| if is_needed { Err(Error::model(why)) } else { Ok(Err(why)) })
    }

    /// The language model of `config`, with `tower` if there is room for it.
    pub(super) fn plan_with_tower(
        &self,
        config: &ModelConfig,
        tower: &Tower,
        first: &dyn Backend,
        limits: Limits,
        plan: PlanModel<'_>,
    ) -> Result<Planned> {
        let spec = &tower.spec;
        let seeing = config.seeing(spec);
        let beside = |bytes| plan(&seeing, TowerNeeds { bytes, unbroken_tokens: spec.unbroken_tokens() });
        // From the largest images down. One that filled a short context would leave no room for a second, or for an answer.
        let sizes = |model: &Planned, index, backend: &dyn Backend| {
            let most = (model.blueprint.context / 2).max(FEWER_TOKENS[1]).min(model.blueprint.longest_image_run());
            let mut specs =
                Vec::from_iter([most].into_iter().chain(FEWER_TOKENS).map(|it| spec.limited_to(it.min(most))));
            specs.dedup_by_key(|spec| spec.processor);
            Vec::from_iter(
                specs
                    .into_iter()
                    .filter_map(|spec| PlannedTower::new(spec, &tower.plan, (index, backend), limits).ok()),
            )
        };

        let mut unreserved = beside(0).ok();
        let on_first = unreserved.as_ref().map(|model| sizes(model, 0, first)).unwrap_or_default();
        let is_untroubled = |model: &mut Planned| model.warnings().next().is_none() && model.devices() == 1;
        if let Some(largest) = on_first.first()
            && let Some(model) = unreserved.take_if(|model| is_untroubled(model) && largest.bytes <= model.spare_bytes)
        {
            return Ok(model.with_tower(largest));
        }

        let blind = plan(config, TowerNeeds::default())?;
        let (context, insists) = (blind.blueprint.context, self.vision == Some(true));
        let reserving = |tower: &PlannedTower, suits: &dyn Fn(&Planned) -> bool| {
            Some(beside(tower.bytes).ok().filter(suits)?.with_tower(tower))
        };
        let keeping =
            |least| on_first.iter().find_map(|tower| reserving(tower, &|model| is_as_good(model, &blind, least)));
        // The model's inputs for images take a little memory wherever the tower is.
        let mut unreserved = unreserved.filter(|model| is_as_good(model, &blind, context - context / 16));
        if let Some(tower) =
            on_first.iter().find(|tower| unreserved.as_ref().is_some_and(|it| tower.bytes <= it.spare_bytes))
        {
            return Ok(unreserved.expect("the tower fits beside it").with_tower(tower));
        }
        let least = if insists { context.min(USEFUL_CONTEXT) } else { context };
        if let Some(model) = (insists || blind.blueprint.warning.is_none()).then(|| keeping(least)).flatten() {
            return Ok(model);
        }
        for (index, choice) in (1..).zip(self.candidates(&Device::of(first))?) {
            let Some(model) = &unreserved else { break };
            let backend = routing::resolve(choice, &self.threads, SelfCheck::Run)?;
            let used = model.blueprint.portions.get(index).map_or(0, |portion| portion.memory.total());
            let spare =
                self.other_budget(index - 1, &*backend).bytes(limits).map_err(Error::engine)?.saturating_sub(used);
            if let Some(tower) = sizes(model, index, &*backend).into_iter().find(|tower| tower.bytes <= spare) {
                return Ok(unreserved.take().expect("the tower was sized for it").with_tower(&tower));
            }
        }
        let at_any_cost = || on_first.iter().rev().find_map(|tower| reserving(tower, &|_| true));
        let needed = on_first.last().map_or("more".into(), |tower| megabytes(tower.bytes));
        let lack = format!("its vision tower needs {needed} of memory beside it");
        match if insists { at_any_cost() } else { keeping(ROOMY_CONTEXT) } {
            Some(model) => Ok(model),
            None if insists => Err(Error::new(ErrorKind::OutOfMemory, format!("the model fits, but {lack}; give it more memory, or a smaller context"))),
            None => Ok(blind.without_tower(format!("this model was loaded to read only text, since {lack}; a smaller context, or `--vision always`, makes room"))),
        }
    }

    /// Hands a tower to the thread that will load it. `own` has the sizes of images that were asked for.
    pub(super) fn start_tower(&self, tower: &PlannedTower, own: &Tower) -> Result<Vision> {
        let PlannedTower { spec, index, device, plan, limits, bytes } = tower.clone();
        let is_reduced = spec.processor != own.spec.processor;
        let (tokens, threads) = (spec.processor.most_cells(), self.threads.clone());
        let load: Loader = Box::new(move |watch| {
            let mut backend = routing::resolve(DeviceChoice::from(&device), &threads, SelfCheck::Run)
                .map_err(|why| why.to_string())?;
            backend.watch(watch);
            let backend = rounding(backend, limits.no_fuse);
            let blueprint = EncoderBlueprint::new(plan.clone(), &*backend, limits);
            let encoder =
                blueprint.and_then(|it| Encoder::load(backend, it, usize::MAX)).map_err(|why| why.to_string())?;
            tracing::info!("the vision tower takes {} on {device}", megabytes(bytes));
            if index > 0 {
                tracing::warn!(
                    "the vision tower runs on {device}; a smaller context, or `--vision always`, makes room for it beside the model"
                );
            }
            if is_reduced {
                tracing::warn!(
                    "large images are scaled down further than the model asks, to fit its context and the memory: a view has up to {tokens} tokens"
                );
            }
            Ok(encoder)
        });
        Vision::start(spec, load).map_err(Error::service)
    }
}

impl PlannedTower {
    /// Its device's budget is the caller's affair.
    fn new(
        spec: TowerSpec,
        plan: &Plan,
        (index, backend): (usize, &dyn Backend),
        limits: Limits,
    ) -> ternion_engine::Result<Self> {
        let patches = spec.processor.most_patches().max(2);
        let limits = Limits {
            model_context: patches,
            context: Some(patches),
            workload: Workload::Batch(1),
            step_tokens: backend.step_tokens(),
            max_memory: None,
            free_memory: Some(u64::MAX),
            ..limits
        };
        let bytes = EncoderBlueprint::new(plan.clone(), backend, limits)?.memory.total();
        Ok(Self { spec, index, device: Device::of(backend), bytes, plan: plan.clone(), limits })
    }
}

/// Whether `model` has so much `context`, and otherwise runs texts about as well as it would if it were `blind`.
fn is_as_good(model: &Planned, blind: &Planned, context: usize) -> bool {
    let [own, usual] = [model, blind].map(|it| &it.blueprint);
    let layers = |it: &Planned| Vec::from_iter(it.blueprint.portions.iter().map(|it| [it.layers, it.expert_layers]));
    own.context >= context
        && own.max_batch() >= usual.max_batch().min(USEFUL_BATCH)
        && own.has_drafter() == usual.has_drafter()
        && layers(model) == layers(blind)
}

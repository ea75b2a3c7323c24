//! Which devices a model that generates is given: those that were named, or as many as it needs.

use ternion_engine::{Blueprint, DeviceBudget, Engine, Limits, Portion, Speculation, Spill, USEFUL_CONTEXT, megabytes};
use ternion_plan::{Backend, NoFuse, Plan};

use super::steps::rounding;
use super::tower::PlannedTower;
use crate::routing::{self, SelfCheck};
use crate::{BackendKind, Device, DeviceChoice, Error, ErrorKind, ModelBuilder, Result};

/// A model that has been sized, and has taken no memory yet.
pub(crate) struct Planned {
    pub blueprint: Blueprint,
    /// Its devices after the first.
    others: Vec<Box<dyn Backend>>,
    no_fuse: NoFuse,
    /// What it leaves of the first one's budget.
    pub spare_bytes: u64,
    /// What its draft head lost, or cost it.
    pub note: Option<String>,
    /// Its vision tower, or why the one that it has was left out.
    pub tower: Option<Result<PlannedTower, String>>,
}

impl Planned {
    pub fn with_tower(self, tower: &PlannedTower) -> Self {
        Self { tower: Some(Ok(tower.clone())), ..self }
    }

    pub fn without_tower(self, why: String) -> Self {
        Self { tower: Some(Err(why)), ..self }
    }

    /// What the user should know of it.
    pub fn warnings(&self) -> impl Iterator<Item = &String> {
        self.note.iter().chain(&self.blueprint.warning)
    }

    /// What it takes on each device, its tower included.
    #[cfg(feature = "cli")]
    pub fn bytes(&self) -> Vec<u64> {
        let mut bytes = Vec::from_iter(self.blueprint.portions.iter().map(|portion| portion.memory.total()));
        if let Some(Ok(tower)) = &self.tower {
            bytes.resize(bytes.len().max(tower.index + 1), 0);
            bytes[tower.index] += tower.bytes;
        }
        bytes
    }

    /// The portions of the devices that have a part.
    fn used(&self) -> impl Iterator<Item = &Portion> {
        self.blueprint.portions.iter().filter(|it| it.memory.total() > 0)
    }

    pub fn devices(&self) -> usize {
        self.used().count()
    }

    pub fn load(self, first: Box<dyn Backend>) -> Result<Engine> {
        let used = Vec::from_iter(self.used().map(describe));
        if used.len() > 1 {
            tracing::warn!("the model is spread over {}", used.join("; and "));
        }
        let backends = [first].into_iter().chain(self.others).map(|backend| rounding(backend, self.no_fuse));
        Engine::load_on(backends.collect(), self.blueprint).map_err(Error::engine)
    }
}

/// Such as `cpu, with the experts of 35 layers in 11900 MB`.
pub fn describe(Portion { device, layers, expert_layers, memory, streams_from }: &Portion) -> String {
    let count = |count: usize| if count == 1 { "1 layer".into() } else { format!("{count} layers") };
    let parts = match (*layers, *expert_layers) {
        (0, 0) => "no layer".into(),
        (0, experts) => format!("the experts of {}", count(experts)),
        (layers, 0) => count(layers),
        (layers, experts) => format!("{} and the experts of {experts}", count(layers)),
    };
    let streams =
        streams_from.map(|least| format!(", which fetches the CPU's weights for steps of {least} tokens or more"));
    format!("{device}, with {parts} in {}{}", megabytes(memory.total()), streams.unwrap_or_default())
}

impl ModelBuilder {
    pub(super) fn spread(
        &self,
        plan: Plan,
        speculation: Speculation,
        first: &dyn Backend,
        limits: Limits,
    ) -> Result<Planned> {
        let on = |others: &[DeviceChoice], cpu_experts| {
            let spill = Spill { cpu_experts, ..self.spill };
            let open = |&choice| routing::resolve(choice, &self.threads, SelfCheck::Run);
            let others = others.iter().map(open).collect::<Result<Vec<_>>>()?;
            let mut devices = vec![DeviceBudget::within(first, limits)];
            devices.extend(others.iter().enumerate().map(|(index, backend)| self.other_budget(index, &**backend)));
            if let Some(last) = devices.last_mut().filter(|_| self.assumes_room) {
                (last.max_memory, last.free_memory) = (None, Some(1 << 60));
            }
            let blueprint = Blueprint::spread(plan.clone(), speculation.clone(), &devices, spill, limits);
            let blueprint = blueprint.map_err(Error::engine)?;
            let spare_bytes = devices[0].bytes(limits).map_err(Error::engine)?.saturating_sub(blueprint.memory.total());
            Ok::<_, Error>(Planned { blueprint, others, no_fuse: limits.no_fuse, spare_bytes, note: None, tower: None })
        };
        let (device, cpu) = (Device::of(first), DeviceChoice::from(BackendKind::Cpu));
        let named = if self.assumes_room { self.candidates(&device) } else { self.named_others(&device) }?;
        if !named.is_empty() || device.kind() == BackendKind::Cpu {
            return on(&named, self.spill.cpu_experts);
        }
        let alone = on(&[], None);
        let is_short = match &alone {
            Ok(planned) => {
                planned.blueprint.context < limits.context.unwrap_or(USEFUL_CONTEXT.min(limits.model_context))
            }
            Err(error) => error.kind() == ErrorKind::OutOfMemory,
        };
        match alone {
            alone if !is_short => alone,
            alone if self.is_automatic => on(&helpers_of(&device), None).or_else(|refusal| alone.map_err(|_| refusal)),
            alone => alone.map_err(|error| error.with_devices(on(&[cpu], None).ok().map(|_| format!("{device},cpu")))),
        }
    }

    /// What the device with this `index` among those after the first may give.
    pub(super) fn other_budget<'a>(&self, index: usize, backend: &'a dyn Backend) -> DeviceBudget<'a> {
        DeviceBudget {
            backend,
            max_memory: self.other_budgets.get(index).copied(),
            free_memory: self.other_free.get(index).copied(),
        }
    }

    /// The devices after the first. Keeping experts on the CPU names that too.
    fn named_others(&self, first: &Device) -> Result<Vec<DeviceChoice>> {
        let cpu = DeviceChoice::from(BackendKind::Cpu);
        let mut all = [&[DeviceChoice::from(first)], &self.other_devices[..]].concat();
        if self.spill.cpu_experts.is_some() && !all.contains(&cpu) {
            all.push(cpu);
        }
        if all.iter().enumerate().any(|(index, choice)| *choice == DeviceChoice::Auto || all[..index].contains(choice))
        {
            return Err(Error::invalid("of several devices, each must be named, and only once"));
        }
        if self.spill.cpu_experts.is_some() && all[all.len() - 1] != cpu {
            return Err(Error::invalid("to keep experts on the CPU, name it last among the devices"));
        }
        if self.other_budgets.len() >= all.len() {
            let (budgets, devices) = (self.other_budgets.len() + 1, all.len());
            return Err(Error::invalid(format!(
                "there are {budgets} memory budgets, and only {devices} of the devices are named"
            )));
        }
        Ok(all.split_off(1))
    }

    /// The devices after `first` that a model may be given.
    pub(crate) fn candidates(&self, first: &Device) -> Result<Vec<DeviceChoice>> {
        let named = self.named_others(first)?;
        Ok(if named.is_empty() && self.is_automatic { helpers_of(first) } else { named })
    }

    /// The most that a model's weights could take on all of its devices.
    pub(super) fn memory_at_hand(&self, first: &dyn Backend) -> Result<u64> {
        let own = first.available_memory().map_err(Error::plan)?.min(self.max_memory.unwrap_or(u64::MAX));
        let size = |(index, choice): (usize, DeviceChoice)| {
            let DeviceChoice::Named(kind, ordinal) = choice else { return None };
            Some(
                kind.devices()
                    .ok()?
                    .get(ordinal)?
                    .memory_bytes()
                    .min(*self.other_budgets.get(index).unwrap_or(&u64::MAX)),
            )
        };
        Ok(own + self.candidates(&Device::of(first))?.into_iter().enumerate().filter_map(size).sum::<u64>())
    }
}

/// What takes the rest of a model that is too large for `device`: its back end's other GPUs, and then the CPU.
fn helpers_of(device: &Device) -> Vec<DeviceChoice> {
    let others = match device.kind() {
        BackendKind::Cpu => return Vec::new(),
        BackendKind::Cuda | BackendKind::Rocm => device.kind().devices().unwrap_or_default(),
        // Their lists also have integrated GPUs and software renderers, which the CPU outruns.
        BackendKind::Metal | BackendKind::Vulkan => Vec::new(),
    };
    others.iter().filter(|other| *other != device).map(DeviceChoice::from).chain([BackendKind::Cpu.into()]).collect()
}

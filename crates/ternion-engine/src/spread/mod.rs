//! Decides what each device gets of a model.
//!
//! Layers are divided among the devices by their memory. A CPU that comes last gets the least that lets the others hold
//! the rest: first the embedding tables, then routed experts, and then whole layers. In long steps a GPU borrows those,
//! unless the room for that would cost decode too much.

mod layers;
mod streaming;

use ternion_plan::{Assignment, Backend, BackendKind, DeviceInfo, Plan, RowClass, Stage, partition, with_loan};

use self::layers::{Layers, Overflow};
pub use self::streaming::Streaming;
use crate::budget::{Budget, Costs, Fit, USEFUL_CONTEXT};
use crate::{Error, Limits, LoweredStage, Memory, Model, Result, Setting, TowerNeeds, Workload, megabytes};

/// A model that must overflow anyway leaves room for this much context, unless one is given.
const ROOMY_CONTEXT: usize = 16 << 10;
/// The most tokens in a step that the CPU has a part in. More would only lengthen the wait for it.
const MOST_STEP_TOKENS: usize = 2048;

/// Streaming is left out if its room on the GPU would give the CPU this many times the weights, or more.
const MOST_GROWTH: f64 = 4.0 / 3.0;
/// Streamed steps are made two or four times as long, if that gives it at most so many times the weights again.
const MOST_GROWTH_FOR_LENGTH: f64 = 1.1;

/// What the user has decided about the CPU's part of a model.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spill {
    /// The number of layers whose routed experts it has.
    pub cpu_experts: Option<usize>,
    /// Whether a GPU borrows its weights in every step of a prompt, or in none.
    pub streams: Option<bool>,
}

/// A device, and what a model may take of it.
#[derive(Clone, Copy)]
pub struct DeviceBudget<'a> {
    /// The device.
    pub backend: &'a dyn Backend,
    /// See [`Limits::max_memory`].
    pub max_memory: Option<u64>,
    /// See [`Limits::free_memory`].
    pub free_memory: Option<u64>,
}

impl<'a> DeviceBudget<'a> {
    /// With the budget of `limits`.
    pub fn within(backend: &'a dyn Backend, limits: Limits) -> Self {
        Self { backend, max_memory: limits.max_memory, free_memory: limits.free_memory }
    }

    /// What a model and its vision tower may take together.
    pub fn bytes(self, limits: Limits) -> Result<u64> {
        let Self { backend, max_memory, free_memory } = self;
        Ok(Budget::new(backend, Limits { max_memory, free_memory, tower: TowerNeeds::default(), ..limits }, 0)?.bytes())
    }
}

/// What one device has of a model.
#[derive(Clone, Debug)]
pub struct Portion {
    /// The device.
    pub device: DeviceInfo,
    /// The layers whose cache and dense weights it has.
    pub layers: usize,
    /// The layers whose routed experts it has.
    pub expert_layers: usize,
    /// What that takes.
    pub memory: Memory,
    /// If it borrows the CPU's weights, the fewest tokens in a step for which it does.
    pub streams_from: Option<usize>,
}

impl Portion {
    /// Whether it does more than look up embeddings.
    pub fn computes(&self) -> bool {
        self.layers + self.expert_layers > 0
    }
}

pub struct Problem<'a> {
    /// Its graph has the draft model's operands too.
    pub plan: &'a Plan,
    pub draft: Option<&'a Plan>,
    pub devices: &'a [DeviceBudget<'a>],
    pub limits: Limits,
    /// See [`crate::Speculation::recurrent_tokens`].
    pub recurrent_tokens: usize,
    pub vocabulary: usize,
}

pub struct Arranged {
    pub plan: Plan,
    pub programs: Vec<LoweredStage>,
    pub fit: Fit,
    pub portions: Vec<Portion>,
}

/// A plan lowered under one assignment.
struct Attempt {
    plan: Plan,
    programs: Vec<LoweredStage>,
    assignment: Assignment,
    limits: Limits,
}

impl Attempt {
    fn uses(&self, device: usize) -> bool {
        self.programs.iter().any(|program| program.uses(device))
    }
}

impl Problem<'_> {
    pub fn solve(&self, spill: Spill) -> Result<Arranged> {
        if spill.streams.is_some() {
            return self.solve_with(spill, 1);
        }
        let plain = self.solve_with(Spill { streams: Some(false), ..spill }, 1)?;
        let cpu = self.devices.len() - 1;
        if cpu == 0 || !plain.portions[cpu].computes() {
            return Ok(plain);
        }
        let on_cpu = |it: &Arranged| it.portions[cpu].memory.weights as f64;
        let pays = |it: &Arranged| {
            it.portions.iter().flat_map(|it| it.streams_from).any(|least| least <= it.fit.resources.step.tokens / 2)
                && on_cpu(it) < MOST_GROWTH * on_cpu(&plain)
                && it.fit.context >= plain.fit.context.min(ROOMY_CONTEXT)
        };
        let Some(usual) = self.solve_with(spill, 1).ok().filter(pays) else { return Ok(plain) };
        // The copies take as long however many tokens a step has, and a GPU is done with the usual number much sooner.
        let is_cheap = |it: &Arranged| pays(it) && on_cpu(it) <= MOST_GROWTH_FOR_LENGTH * on_cpu(&usual);
        let longer = [4, 2].into_iter().find_map(|stretch| self.solve_with(spill, stretch).ok().filter(is_cheap));
        Ok(longer.unwrap_or(usual))
    }

    fn solve_with(&self, Spill { cpu_experts, streams }: Spill, stretch: usize) -> Result<Arranged> {
        let has_cpu =
            self.devices.len() > 1 && self.devices[self.devices.len() - 1].backend.info().kind == BackendKind::Cpu;
        let front = self.devices.len() - usize::from(has_cpu);
        let context = |most: usize| self.limits.context.unwrap_or(most.min(self.limits.model_context));
        let sequences = if let Workload::Batch(count) = self.limits.workload { count } else { 1 };
        let layers = Layers::of(self.plan, self.draft, self.devices[0].backend, sequences, context(ROOMY_CONTEXT));
        let working = if front > 1 { self.working_bytes()? } else { 0 };
        let rooms =
            (0..front).map(|device| Ok(self.budget(device, self.limits)?.bytes().saturating_sub(working).max(1)));
        let rooms = rooms.collect::<Result<Vec<_>>>()?;
        let attempt = |overflow| {
            self.attempt(layers.assign(&rooms, overflow), if has_cpu { streams } else { Some(false) }, stretch)
        };
        if !has_cpu {
            return self.arrange(attempt(Overflow::default())?, &layers);
        }

        let holds = |attempt: &Attempt, most: usize| {
            let limits = Limits { context: Some(context(most)), ..attempt.limits };
            (0..front).filter(|&device| attempt.uses(device)).all(|device| self.fit(attempt, device, limits).is_ok())
        };
        let overflows = layers.overflows(cpu_experts);
        let least = attempt(overflows[0])?;
        if holds(&least, USEFUL_CONTEXT) {
            return self.arrange(least, &layers);
        }
        // A roomy context is worth slower layers, but not a refusal where the CPU is short of memory too.
        let with_context = |most| {
            let too_little = overflows.partition_point(|&it| attempt(it).is_ok_and(|attempt| !holds(&attempt, most)));
            self.arrange(attempt(overflows[too_little.min(overflows.len() - 1)])?, &layers)
        };
        with_context(ROOMY_CONTEXT).or_else(|_| with_context(USEFUL_CONTEXT))
    }

    /// About what any device needs beside its weights and its cache, at the least.
    fn working_bytes(&self) -> Result<u64> {
        let Attempt { plan, programs, .. } = self.attempt(Assignment::default(), Some(false), 1)?;
        let workload =
            if let Workload::Batch(_) = self.limits.workload { self.limits.workload } else { Workload::Batch(1) };
        let limits = Limits { workload, step_tokens: self.limits.step_tokens.min(Limits::STEP_TOKENS), ..self.limits };
        let costs = Costs::new(&plan, &programs, false, limits.step_tokens, (0, self.devices[0].backend));
        Ok(costs.memory(self.budget(0, limits)?.largest_step(self.vocabulary)).working)
    }

    fn budget(&self, device: usize, limits: Limits) -> Result<Budget> {
        let DeviceBudget { backend, max_memory, free_memory } = self.devices[device];
        let tower = TowerNeeds { bytes: if device == 0 { limits.tower.bytes } else { 0 }, ..limits.tower };
        Budget::new(backend, Limits { max_memory, free_memory, tower, ..limits }, self.recurrent_tokens)
    }

    fn attempt(&self, assignment: Assignment, streams: Option<bool>, stretch: usize) -> Result<Attempt> {
        let backends = Vec::from_iter(self.devices.iter().map(|device| device.backend));
        let is_slow = |device: usize| device > 0 && backends[device].uses_host_memory();
        let has_slow_part = assignment.layers.iter().any(|layer| is_slow(layer.dense) || is_slow(layer.experts));
        let step_tokens = self.limits.step_tokens.min(if has_slow_part { MOST_STEP_TOKENS } else { usize::MAX });
        let mut limits = Limits { step_tokens, ..self.limits };
        let largest = self.budget(0, limits)?.largest_step(self.vocabulary);

        let mut plan = self.plan.clone();
        let mut programs = Vec::new();
        for (model, own) in [(Model::Main, Some(self.plan)), (Model::Draft, self.draft)] {
            let Some(own) = own else { continue };
            let stages = partition(&mut plan.graph, &own.stages, &assignment);
            programs.extend(LoweredStage::all(model, &mut plan.graph, &stages, largest, &backends, limits.no_fuse)?);
            if model == Model::Main && streams != Some(false) && RowClass::of(largest.tokens) == RowClass::Many {
                // The CPU's layers follow those of the last GPU.
                let lender = backends.len() - 1;
                let borrower = assignment.layers.iter().map(|it| it.dense).filter(|&it| it < lender).max().unwrap_or(0);
                let (pieces, layers) = with_loan(&mut plan.graph, &stages[Stage::Body as usize], lender, borrower);
                let is_forced = streams == Some(true);
                if let Some(it) = Streaming::new((&pieces, layers), [lender, borrower], backends[borrower], is_forced) {
                    limits.step_tokens = it.step_tokens(self.limits.step_tokens, stretch);
                    programs.push(LoweredStage::streamed(&mut plan.graph, &pieces, it, &backends, limits.no_fuse)?);
                }
            }
        }
        Ok(Attempt { plan, programs, assignment, limits })
    }

    fn fit(&self, attempt: &Attempt, device: usize, limits: Limits) -> Result<Fit> {
        let backend = self.devices[device].backend;
        self.budget(device, limits)?.fit(&attempt.plan, self.vocabulary, &attempt.programs, (device, backend))
    }

    fn arrange(&self, attempt: Attempt, layers: &Layers) -> Result<Arranged> {
        let fit_of =
            |device| self.fit(&attempt, device, attempt.limits).map_err(|why| self.explain(why, device, layers));
        let mut fit = fit_of(0)?;
        for device in (1..self.devices.len()).filter(|&device| attempt.uses(device)) {
            let own = fit_of(device)?;
            let computes = attempt.assignment.layers.iter().any(|layer| [layer.dense, layer.experts].contains(&device));
            // Looking up embeddings takes no time, so that is no reason for a smaller batch.
            fit = if computes { fit.and(own) } else { fit };
        }
        let portion = |(index, device): (usize, &DeviceBudget<'_>)| {
            let Attempt { plan, programs, assignment, limits } = &attempt;
            let costs = Costs::new(plan, programs, fit.has_shortcut, limits.step_tokens, (index, device.backend));
            let of_layers = assignment.layers.iter().enumerate();
            Portion {
                device: device.backend.info().clone(),
                layers: assignment.layers.iter().filter(|layer| layer.dense == index).count(),
                expert_layers: of_layers
                    .filter(|&(at, layer)| layer.experts == index && layers.has_experts(at))
                    .count(),
                memory: if attempt.uses(index) { costs.memory_at(fit.resources.step) } else { Memory::default() },
                streams_from: costs.streaming().filter(|it| it.borrower == index).map(|it| it.least_tokens),
            }
        };
        let portions = self.devices.iter().enumerate().map(portion).collect();
        Ok(Arranged { plan: attempt.plan, programs: attempt.programs, fit, portions })
    }

    /// With several devices, a refusal also says what all of them have.
    fn explain(&self, error: Error, device: usize, layers: &Layers) -> Error {
        let (Error::DoesNotFit { message, .. }, 2..) = (&error, self.devices.len()) else { return error };
        let at_hand = |(index, it): (usize, &DeviceBudget<'_>)| {
            format!(
                "{} on {}",
                megabytes(self.budget(index, self.limits).map_or(0, |it| it.bytes())),
                it.backend.info()
            )
        };
        let message = format!(
            "the model's weights and cache take about {}, and there are {}; for its part on {}, {message}",
            megabytes(layers.total_bytes()),
            Vec::from_iter(self.devices.iter().enumerate().map(at_hand)).join(" and "),
            self.devices[device].backend.info(),
        );
        Error::DoesNotFit { message, remedies: &[Setting::Quantization, Setting::Context, Setting::Memory] }
    }
}

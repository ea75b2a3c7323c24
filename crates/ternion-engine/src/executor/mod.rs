//! A plan loaded on its devices: buffers are placed once, and programs are replayed.

mod device;
mod lent_blocks;
mod ngrams;
mod relay;

use std::time::Duration;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use ternion_plan::{
    Address, Backend, Lowered, Mask, NO_TOKEN, Plan, Ports, Query, Result, RowClass, Rows, SamplingRow, Sizes, Stage,
    Value,
};

use self::device::Device;
use self::lent_blocks::LentBlocks;
use self::ngrams::Ngrams;
use self::relay::Parcels;
use crate::pipeline::StepRunner;
use crate::step::Step;
use crate::{Logprobs, LoweredStage, Model};

/// The time spent in one kind of op while profiling.
#[derive(Clone, Debug)]
pub struct Timing {
    /// The class of rows that it ran on.
    pub class: RowClass,
    /// The op, with its shapes.
    pub op: String,
    /// The kernel that ran it.
    pub kernel: String,
    /// How often it ran.
    pub calls: u64,
    /// The sum over those calls.
    pub total: Duration,
}

impl Timing {
    fn add_all(profile: &mut Vec<Self>, class: RowClass, steps: &[Lowered], times: &[Duration]) {
        for (step, &time) in steps.iter().zip(times) {
            let op = step.op.to_string();
            match profile.iter_mut().find(|it| it.class == class && it.op == op && it.kernel == step.kernel) {
                Some(timing) => (timing.calls, timing.total) = (timing.calls + 1, timing.total + time),
                None => profile.push(Self { class, op, kernel: step.kernel.clone(), calls: 1, total: time }),
            }
        }
    }
}

/// Reads of a step's results that have been queued.
pub struct Tickets {
    rows: usize,
    tokens: Option<usize>,
    /// For the log-probabilities, and for the most probable tokens.
    scores: Option<[usize; 2]>,
}

/// A step's results, by output row.
#[derive(Default)]
pub struct Results {
    pub tokens: Vec<u32>,
    pub logprobs: Vec<[f32; 1 + Query::MAX_TOP]>,
    pub top_tokens: Vec<[u32; Query::MAX_TOP]>,
}

impl Results {
    /// The answer to a row's query.
    pub fn logprobs(&self, row: usize) -> Logprobs {
        let [logprob, of_top @ ..] = self.logprobs[row];
        let top = self.top_tokens[row].into_iter().zip(of_top).take_while(|&(token, _)| token != NO_TOKEN);
        Logprobs { logprob, top: top.collect() }
    }
}

pub struct Executor {
    pub capacity: Sizes,
    /// Filled while it is `Some`.
    pub profile: Option<Vec<Timing>>,
    /// The first has the head, and so every result.
    devices: Vec<Device>,
    ports: Ports,
    ngrams: Vec<Ngrams>,
    masks: Vec<Mask>,
    /// For each model, whether every row's choice of a mask is known to be none.
    has_no_mask_chosen: Vec<bool>,
    programs: Vec<LoweredStage>,
    /// Whether more than one device has a part.
    is_spread: bool,
    /// Whether they can work on different chunks of a long step at once.
    overlaps: bool,
    /// The program in which a GPU borrows the CPU's weights.
    streamed: Option<usize>,
    lent_blocks: LentBlocks,
    parcels: Parcels,
    /// Those of the step being run.
    sizes: Sizes,
    model: Model,
}

impl Executor {
    /// `masks` has those of each model's logits.
    pub fn load(
        backends: Vec<Box<dyn Backend>>,
        mut plan: Plan,
        mut programs: Vec<LoweredStage>,
        masks: Vec<Mask>,
        capacity: Sizes,
    ) -> Result<Self> {
        let mut devices = Vec::from_iter(backends.into_iter().map(|backend| Device::new(backend, plan.inputs)));
        let has_part = |&index: &usize| programs.iter().any(|program| program.uses(index));
        let used = Vec::from_iter((0..devices.len()).filter(has_part));
        let is_spread = used.len() > 1;
        let blame = |device: &Device, error| if is_spread { device.blame(error) } else { error };
        for &index in &used {
            let device = &mut devices[index];
            device.compile_kernels(index, &mut plan.graph, &mut programs).map_err(|error| blame(device, error))?;
        }
        for &index in &used {
            let device = &mut devices[index];
            device.load_matrices(index, &plan.graph, &programs).map_err(|error| blame(device, error))?;
        }
        let streamed = programs.iter().enumerate().find_map(|(index, it)| Some((index, it.streaming.as_ref()?)));
        if let Some((_, streaming)) = streamed {
            let loan = devices[streaming.lender].backend.lend(&streaming.layers)?;
            let device = &mut devices[streaming.borrower];
            device.backend.borrow(loan).map_err(|error| device.blame(error))?;
        }
        for &index in &used {
            let device = &mut devices[index];
            device.load(index, &plan.graph, plan.ports, &programs, capacity).map_err(|error| blame(device, error))?;
        }
        let is_long_body =
            |it: &&LoweredStage| (it.model, it.stage, it.class) == (Model::Main, Stage::Body, RowClass::Many);
        Ok(Self {
            capacity,
            profile: None,
            devices,
            ports: plan.ports,
            ngrams: plan.ngrams.into_iter().map(Ngrams::new).collect(),
            has_no_mask_chosen: vec![false; masks.len()],
            masks,
            is_spread,
            overlaps: programs.iter().find(is_long_body).is_some_and(|body| body.can_overlap(&plan.graph)),
            streamed: streamed.map(|(index, _)| index),
            lent_blocks: LentBlocks::default(),
            programs,
            parcels: Parcels::default(),
            sizes: capacity,
            model: Model::Main,
        })
    }

    pub fn backends(&mut self) -> impl Iterator<Item = &mut dyn Backend> {
        self.devices.iter_mut().map(|device| &mut *device.backend as _)
    }

    /// With several devices, an error says whose it is.
    fn on<T>(&mut self, device: usize, work: impl FnOnce(&mut Device) -> Result<T>) -> Result<T> {
        let device = &mut self.devices[device];
        work(device).map_err(|error| if self.is_spread { device.blame(error) } else { error })
    }

    /// Whether `model` has a shortcut, and it is the faster way to tokens for these rows.
    fn pays_to_take_shortcut(&self, model: Model, rows: usize, settings: &[SamplingRow]) -> bool {
        let vocabulary = self.masks[model as usize].logits.width;
        let mut shortcuts = self.programs.iter().filter(|it| it.model == model).flat_map(|it| &it.shortcut);
        shortcuts.next().is_some_and(|shortcut| shortcut.pays(rows, settings, vocabulary))
    }

    fn is_followed(&self, model: Model) -> bool {
        self.programs.iter().any(|it| (it.model, it.stage) == (model, Stage::Follow))
    }

    /// Has the device record the plainest steps of `model` in which up to so many `rows` decode, before an answer waits for that.
    pub fn rehearse(&mut self, model: Model, rows: usize) -> Result<()> {
        self.model = model;
        for rows in (1..=rows).filter(|_| !self.is_spread) {
            let body = Sizes { tokens: rows, sequences: rows, singles: rows, outputs: 0, longest: 1, ..self.capacity };
            let handle = |stage| {
                let outputs = if stage == Stage::Body { 0 } else { rows };
                (self.devices[0].handle(self.program(stage, RowClass::of(rows)), 0), Sizes { outputs, ..body })
            };
            let step = [Stage::Body, Stage::Head, Stage::Sample].map(handle);
            let short =
                self.pays_to_take_shortcut(model, rows, &[]).then(|| [Stage::Body, Stage::Shortcut].map(handle));
            let follow = self.is_followed(model).then(|| handle(Stage::Follow));
            self.devices[0].backend.rehearse(&step)?;
            short.map_or(Ok(()), |short| self.devices[0].backend.rehearse(&short))?;
            follow.map_or(Ok(()), |follow| self.devices[0].backend.rehearse(&[follow]))?;
        }
        Ok(())
    }

    /// Queues the body.
    pub fn forward(&mut self, step: &Step) -> Result<()> {
        let (ports, capacity) = (self.ports, self.capacity);
        (self.sizes, self.model) = (step.sizes(capacity), step.model);
        let pays = |&program: &usize| self.programs[program].streaming.as_ref().is_some_and(|it| it.pays_in(step));
        let streamed = self.streamed.filter(|_| step.model == Model::Main).filter(pays);
        let may_be_cut = step.model == Model::Main && streamed.is_none() && !step.looks_ahead();
        let chunks = self.chunks(step.tokens.len()).filter(|_| may_be_cut);
        self.look_up_ngrams(step)?;
        if let Some(chunks) = &chunks {
            self.run_in_chunks(self.program(Stage::Body, RowClass::Many), step, chunks)?;
        }
        for device in 0..self.devices.len() {
            self.write_ngrams(device, &(0..step.tokens.len()))?;
            self.on(device, |it| it.write_inputs(step, ports, capacity))?;
        }
        if let Some(program) = streamed {
            self.lent_blocks.begin(step);
            self.run_program(program)?;
            self.return_blocks(program, |_| true)?;
        } else if chunks.is_none() {
            self.run(Stage::Body)?;
        }
        self.sizes.outputs = step.output_rows.len();
        Ok(())
    }

    /// Queues the head and `queries` for the last step's tokens from `first_row` on.
    pub fn score(&mut self, first_row: usize, queries: &[Query]) -> Result<Tickets> {
        let rows: Vec<u32> = (first_row as u32..).take(queries.len()).collect();
        self.write_any(self.ports.output_rows, cast_slice(&rows))?;
        self.write_any(self.ports.queries, cast_slice(queries))?;
        self.sizes.outputs = queries.len();
        self.run(Stage::Head)?;
        Ok(Tickets { rows: queries.len(), tokens: None, scores: Some(self.answer_queries()?) })
    }

    fn answer_queries(&mut self) -> Result<[usize; 2]> {
        self.run(Stage::Score)?;
        Ok([self.start_read(self.ports.logprobs)?, self.start_read(self.ports.top_tokens)?])
    }

    /// Runs the head on this many outputs of the last step, if it has one, and reads all of `result`.
    pub fn read_result(&mut self, outputs: usize, result: Value) -> Result<Vec<f32>> {
        self.sizes.outputs = outputs;
        if result.rows == Rows::Outputs {
            self.run(Stage::Head)?;
        }
        let mut numbers = vec![0.0; self.sizes.rows(result) * result.width];
        let address = self.address(result);
        self.on(0, |it| it.backend.read(address, cast_slice_mut(&mut numbers)))?;
        Ok(numbers)
    }

    /// Writes a port on each device that has it.
    pub fn write_any(&mut self, port: Value, bytes: &[u8]) -> Result<()> {
        (0..self.devices.len()).try_for_each(|device| self.on(device, |it| it.write(port, bytes)))
    }

    /// Writes a port of the first device from this row on.
    pub fn write_rows(&mut self, port: Value, first_row: usize, bytes: &[u8]) -> Result<()> {
        let mut address = self.address(port);
        address.offset += (first_row * port.row_bytes()) as u64;
        self.on(0, |it| it.backend.write(address, bytes))
    }

    fn start_read(&mut self, port: Value) -> Result<usize> {
        let (address, bytes) = (self.address(port), self.sizes.bytes(port) as usize);
        self.on(0, |it| it.backend.start_read(address, bytes))
    }

    fn finish_read<Row: Pod>(&mut self, ticket: usize, rows: usize, out: &mut Vec<Row>) -> Result<()> {
        out.resize(rows, Row::zeroed());
        self.on(0, |it| it.backend.finish_read(ticket, cast_slice_mut(out)))
    }

    fn address(&self, port: Value) -> Address {
        self.devices[0].address(port).expect("results are kept on the first device")
    }

    fn program(&self, stage: Stage, class: RowClass) -> usize {
        let found = self.programs.iter().position(|it| (it.model, it.stage, it.class) == (self.model, stage, class));
        found.expect("every class within the capacity is compiled")
    }

    fn run(&mut self, stage: Stage) -> Result<()> {
        let rows = stage.rows(self.sizes);
        if rows == 0 { Ok(()) } else { self.run_program(self.program(stage, RowClass::of(rows))) }
    }
}

impl StepRunner for Executor {
    type Tickets = Tickets;

    fn runs_ahead(&self) -> bool {
        // The host carries values between devices, so it has waited for most of a step by the time that is queued.
        // N-grams are looked up by the host, which must therefore know every token.
        !self.is_spread && self.ngrams.is_empty() && self.devices[0].backend.runs_ahead()
    }

    fn begin(&mut self, step: &mut Step) -> Result<()> {
        if step.queries.is_empty() && self.pays_to_take_shortcut(step.model, step.settings.len(), &step.settings) {
            step.take_shortcut();
            // A shortcut always reads them. Later, this write would cut a GPU's step in two.
            if !std::mem::replace(&mut self.has_no_mask_chosen[step.model as usize], true) {
                let choices = self.masks[step.model as usize].choices;
                self.write_any(choices, cast_slice(&vec![Mask::NONE; self.capacity.rows(choices)]))?;
            }
        }
        self.forward(step)?;
        if !step.takes_shortcut {
            self.run(Stage::Head)?;
            if !step.penalties.is_empty() {
                self.run(Stage::Penalize)?;
            }
        }
        if step.is_guided { self.on(0, |it| it.backend.submit()) } else { Ok(()) }
    }

    fn conclude(&mut self, step: &Step) -> Result<Tickets> {
        let Mask { choices, masks, .. } = self.masks[step.model as usize];
        if !step.masks.is_empty() {
            self.has_no_mask_chosen[step.model as usize] = false;
            self.write_any(choices, cast_slice(&step.mask_choices))?;
            self.write_any(masks, cast_slice(&step.masks))?;
        }
        let stages: &[Stage] = match (step.takes_shortcut, step.masks.is_empty()) {
            (true, _) => &[Stage::Shortcut],
            (false, true) => &[Stage::Sample],
            (false, false) => &[Stage::Mask, Stage::Sample],
        };
        stages.iter().try_for_each(|&stage| self.run(stage))?;
        let scores = (!step.queries.is_empty()).then(|| self.answer_queries()).transpose()?;
        let tokens = Some(self.start_read(self.ports.sampled)?);
        // The device does this while the host takes the tokens and forms the next step.
        if self.is_followed(step.model) {
            self.run(Stage::Follow)?;
            self.on(0, |it| it.backend.submit())?;
        }
        Ok(Tickets { rows: self.sizes.outputs, tokens, scores })
    }

    fn collect(&mut self, Tickets { rows, tokens, scores }: Tickets, results: &mut Results) -> Result<()> {
        if let Some([logprobs, top_tokens]) = scores {
            self.finish_read(logprobs, rows, &mut results.logprobs)?;
            self.finish_read(top_tokens, rows, &mut results.top_tokens)?;
        }
        tokens.map_or(Ok(()), |tokens| self.finish_read(tokens, rows, &mut results.tokens))
    }
}

//! A plan loaded on its device: buffers are placed once, and programs are replayed.

use std::time::Duration;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use ternion_plan::{
    ALIGNMENT, Address, Backend, Graph, Lowered, Mask, NO_TOKEN, NoFuse, Op, Plan, Ports, Program, Query, Result, Role,
    RowClass, Rows, Shortcut, Sizes, Stage, Value, allocate_all, lower,
};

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
    pub backend: Box<dyn Backend>,
    pub capacity: Sizes,
    /// Filled while it is `Some`.
    pub profile: Option<Vec<Timing>>,
    ports: Ports,
    masks: Vec<Mask>,
    addresses: Vec<Option<Address>>,
    programs: Vec<(LoweredStage, usize)>,
    /// Those of the step being run.
    sizes: Sizes,
    model: Model,
    staging: Vec<u8>,
}

impl Executor {
    /// `masks` has those of each model's logits.
    pub fn load(
        mut backend: Box<dyn Backend>,
        mut plan: Plan,
        mut stages: Vec<LoweredStage>,
        masks: Vec<Mask>,
        capacity: Sizes,
    ) -> Result<Self> {
        compile_kernels(&mut *backend, &mut plan.graph, &mut stages)?;
        let graph = &plan.graph;
        let ports = plan.ports;
        backend.load(graph.matrices())?;

        // The step's inputs come first and in their order, so that one copy carries them all.
        let inputs = Step::default().inputs(ports).map(|(port, _)| port);
        let lasting = graph.values().iter().filter(|(_, role)| *role != Role::Scratch).map(|&(value, _)| value);
        let lasting = inputs.into_iter().chain(lasting.filter(|value| !inputs.contains(value)));
        let lengths = lasting.clone().map(|value| capacity.bytes(value));
        let mut addresses = vec![None; graph.values().len()];
        for (value, address) in lasting.zip(allocate_all(&mut *backend, lengths)?) {
            addresses[value.id] = Some(address);
        }
        for ((_, role), address) in graph.values().iter().zip(&addresses) {
            if let (Role::Constant(numbers), Some(address)) = (role, address) {
                backend.write(*address, cast_slice(numbers))?;
            }
        }

        let scratches: Vec<_> = stages.iter().map(|lowered| lowered.scratch(&plan, capacity)).collect();
        let scratch_bytes = scratches.iter().map(|scratch| scratch.bytes).max().unwrap_or(0);
        let buffer = backend.allocate(scratch_bytes)?;
        let mut programs = Vec::new();
        for (lowered, scratch) in stages.into_iter().zip(scratches) {
            let mut addresses = addresses.clone();
            for (&id, &offset) in &scratch.offsets {
                addresses[id] = Some(Address { buffer, offset });
            }
            let ops: Vec<Op> = lowered.steps.iter().map(|step| step.op.clone()).collect();
            let handle =
                backend.compile(&Program { ops: &ops, class: lowered.class, capacity, addresses: &addresses })?;
            programs.push((lowered, handle));
        }
        let input_bytes: u64 = inputs.map(|port| capacity.bytes(port).next_multiple_of(ALIGNMENT)).iter().sum();
        let staging = Vec::with_capacity(input_bytes as usize);
        Ok(Self {
            backend,
            capacity,
            profile: None,
            ports,
            masks,
            model: Model::Main,
            addresses,
            programs,
            sizes: capacity,
            staging,
        })
    }

    /// Whether there is a shortcut, and it is the faster way to all that `step` asks for.
    fn suits_shortcut(&self, step: &Step) -> bool {
        let vocabulary = self.masks[step.model as usize].logits.width;
        let mut shortcuts =
            self.programs.iter().filter(|(it, _)| it.model == step.model).flat_map(|(it, _)| &it.shortcut);
        let suits = |shortcut: &Shortcut| step.settings.iter().all(|row| (shortcut.suits)(row, vocabulary));
        step.queries.is_empty() && shortcuts.next().is_some_and(suits)
    }

    /// Queues the body.
    pub fn forward(&mut self, step: &Step) -> Result<()> {
        self.staging.clear();
        for (value, bytes) in step.inputs(self.ports).into_iter().filter(|(_, bytes)| !bytes.is_empty()) {
            assert!(bytes.len() as u64 <= self.capacity.bytes(value), "a step stays within the capacity");
            self.staging.resize(self.address(value).offset as usize, 0);
            self.staging.extend_from_slice(bytes);
        }
        self.backend.write(self.address(self.ports.output_rows), &self.staging)?;
        self.write_any(self.ports.records, cast_slice(&step.records))?;
        self.write_any(self.ports.positions_by_length, cast_slice(&step.positions_by_length))?;
        // The body does not depend on the outputs, so leaving them out lets more steps share a recording.
        let tokens = step.tokens.len();
        let sequences = step.spans.len();
        let longest = step.positions.iter().max().map_or(0, |&last| last as usize + 1);
        let singles = step.spans.iter().take_while(|&&[_, count]| count == 1).count();
        self.sizes = Sizes { tokens, sequences, singles, outputs: 0, longest, ..self.capacity };
        self.model = step.model;
        self.run(Stage::Body)?;
        self.sizes.outputs = step.output_rows.len();
        Ok(())
    }

    /// Queues the head and `queries` for the last step's tokens from `first_row` on.
    pub fn score(&mut self, first_row: usize, queries: &[Query]) -> Result<Tickets> {
        let rows: Vec<u32> = (first_row as u32..).take(queries.len()).collect();
        self.backend.write(self.address(self.ports.output_rows), cast_slice(&rows))?;
        self.backend.write(self.address(self.ports.queries), cast_slice(queries))?;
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
        self.backend.read(self.address(result), cast_slice_mut(&mut numbers))?;
        Ok(numbers)
    }

    /// Even an empty write would cut a GPU's step in two.
    pub fn write_any(&mut self, port: Value, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() { Ok(()) } else { self.backend.write(self.address(port), bytes) }
    }

    fn start_read(&mut self, port: Value) -> Result<usize> {
        self.backend.start_read(self.address(port), self.sizes.bytes(port) as usize)
    }

    fn finish_read<Row: Pod>(&mut self, ticket: usize, rows: usize, out: &mut Vec<Row>) -> Result<()> {
        out.resize(rows, Row::zeroed());
        self.backend.finish_read(ticket, cast_slice_mut(out))
    }

    fn address(&self, port: Value) -> Address {
        self.addresses[port.id].expect("ports are kept values")
    }

    fn run(&mut self, stage: Stage) -> Result<()> {
        let rows = if stage == Stage::Body { self.sizes.tokens } else { self.sizes.outputs };
        if rows == 0 {
            return Ok(());
        }
        let class = RowClass::of(rows);
        let found = self
            .programs
            .iter()
            .find(|(lowered, _)| (lowered.model, lowered.stage, lowered.class) == (self.model, stage, class));
        let (lowered, handle) = found.expect("every class within the capacity is compiled");
        let Some(profile) = &mut self.profile else {
            return self.backend.run(*handle, self.sizes);
        };
        for (step, time) in lowered.steps.iter().zip(self.backend.run_timed(*handle, self.sizes)?) {
            let op = step.op.to_string();
            match profile.iter_mut().find(|timing| timing.class == class && timing.op == op) {
                Some(timing) => (timing.calls, timing.total) = (timing.calls + 1, timing.total + time),
                None => profile.push(Timing { class, op, kernel: step.kernel.clone(), calls: 1, total: time }),
            }
        }
        Ok(())
    }
}

/// Compiles every kernel at once. A fused op for which none compiles is then declined, and gives way to its fallback.
fn compile_kernels(backend: &mut dyn Backend, graph: &mut Graph, stages: &mut [LoweredStage]) -> Result<()> {
    let ops = stages.iter().flat_map(|lowered| lowered.steps.iter().map(|step| (&step.op, lowered.class)));
    backend.anticipate(&ops.collect::<Vec<_>>())?;
    // A shortcut's kernels are its back end's own affair.
    for lowered in stages.iter_mut().filter(|lowered| lowered.shortcut.is_none()) {
        for step in std::mem::take(&mut lowered.steps) {
            match backend.kernel(&step.op, lowered.class) {
                Some(kernel) => lowered.steps.push(Lowered { kernel, ..step }),
                None => lowered.steps.extend(lower(graph, &[step.op], lowered.class, backend, NoFuse::default())?),
            }
        }
    }
    Ok(())
}

impl StepRunner for Executor {
    type Tickets = Tickets;

    fn runs_ahead(&self) -> bool {
        self.backend.runs_ahead()
    }

    fn begin(&mut self, step: &mut Step) -> Result<()> {
        if self.suits_shortcut(step) {
            step.take_shortcut();
        }
        self.forward(step)?;
        if !step.takes_shortcut {
            self.run(Stage::Head)?;
            if !step.penalties.is_empty() {
                self.run(Stage::Penalize)?;
            }
        }
        if step.is_guided { self.backend.submit() } else { Ok(()) }
    }

    fn conclude(&mut self, step: &Step) -> Result<Tickets> {
        let Mask { choices, masks, .. } = self.masks[step.model as usize];
        self.write_any(choices, cast_slice(&step.mask_choices))?;
        self.write_any(masks, cast_slice(&step.masks))?;
        let stages: &[Stage] = match (step.takes_shortcut, step.masks.is_empty()) {
            (true, _) => &[Stage::Shortcut],
            (false, true) => &[Stage::Sample],
            (false, false) => &[Stage::Mask, Stage::Sample],
        };
        stages.iter().try_for_each(|&stage| self.run(stage))?;
        let scores = (!step.queries.is_empty()).then(|| self.answer_queries()).transpose()?;
        Ok(Tickets { rows: self.sizes.outputs, tokens: Some(self.start_read(self.ports.sampled)?), scores })
    }

    fn collect(&mut self, Tickets { rows, tokens, scores }: Tickets, results: &mut Results) -> Result<()> {
        if let Some([logprobs, top_tokens]) = scores {
            self.finish_read(logprobs, rows, &mut results.logprobs)?;
            self.finish_read(top_tokens, rows, &mut results.top_tokens)?;
        }
        tokens.map_or(Ok(()), |tokens| self.finish_read(tokens, rows, &mut results.tokens))
    }
}

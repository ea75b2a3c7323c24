//! A blueprint loaded on its device: buffers are placed once, and programs are replayed.

use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};
use ternion_plan::{ALIGNMENT, Address, Backend, Op, Ports, Program, Result, Role, RowClass, Sizes, Stage, Value};

use crate::step::Step;
use crate::{Blueprint, Routine};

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

pub struct Executor {
    pub backend: Box<dyn Backend>,
    pub capacity: Sizes,
    /// Filled while it is `Some`.
    pub profile: Option<Vec<Timing>>,
    ports: Ports,
    addresses: Vec<Option<Address>>,
    programs: Vec<(Routine, usize)>,
    /// Those of the step being run.
    sizes: Sizes,
    staging: Vec<u8>,
}

impl Executor {
    pub fn load(mut backend: Box<dyn Backend>, blueprint: Blueprint) -> Result<Self> {
        let Blueprint { plan, routines, capacity, .. } = blueprint;
        let (graph, ports) = (&plan.graph, plan.ports);
        let ops = routines.iter().flat_map(|routine| routine.steps.iter().map(|step| (&step.op, routine.class)));
        backend.anticipate(&ops.collect::<Vec<_>>())?;
        backend.load(graph.matrices())?;

        // The step's inputs come first and in their order, so that one copy carries them all.
        let inputs = Step::default().inputs(ports).map(|(port, _)| port);
        let lasting = graph.values().iter().filter(|(_, role)| *role != Role::Scratch).map(|&(value, _)| value);
        let (mut offsets, mut end) = (vec![None; graph.values().len()], 0);
        for value in inputs.into_iter().chain(lasting) {
            if offsets[value.id].is_none() {
                offsets[value.id] = Some(end);
                end += capacity.bytes(value).next_multiple_of(ALIGNMENT);
            }
        }
        let buffer = backend.allocate(end)?;
        let addresses: Vec<_> = offsets.iter().map(|offset| offset.map(|offset| Address { buffer, offset })).collect();
        for ((_, role), address) in graph.values().iter().zip(&addresses) {
            if let (Role::Constant(numbers), Some(address)) = (role, address) {
                backend.write(*address, cast_slice(numbers))?;
            }
        }

        let buffer = backend.allocate(routines.iter().map(|routine| routine.scratch.bytes).max().unwrap_or(0))?;
        let mut programs = Vec::new();
        for routine in routines {
            let mut addresses = addresses.clone();
            for (&id, &offset) in &routine.scratch.offsets {
                addresses[id] = Some(Address { buffer, offset });
            }
            let ops: Vec<Op> = routine.steps.iter().map(|step| step.op.clone()).collect();
            let handle =
                backend.compile(&Program { ops: &ops, class: routine.class, capacity, addresses: &addresses })?;
            programs.push((routine, handle));
        }
        let input_bytes: u64 = inputs.map(|port| capacity.bytes(port).next_multiple_of(ALIGNMENT)).iter().sum();
        let staging = Vec::with_capacity(input_bytes as usize);
        Ok(Self { backend, capacity, profile: None, ports, addresses, programs, sizes: capacity, staging })
    }

    /// Queues the body and, if the step has output rows, the head.
    pub fn forward(&mut self, step: &Step) -> Result<()> {
        self.staging.clear();
        for (value, bytes) in step.inputs(self.ports).into_iter().filter(|(_, bytes)| !bytes.is_empty()) {
            assert!(bytes.len() as u64 <= self.capacity.bytes(value), "a step stays within the capacity");
            self.staging.resize(self.address(value).offset as usize, 0);
            self.staging.extend_from_slice(bytes);
        }
        self.backend.write(self.address(self.ports.output_rows), &self.staging)?;
        // The body does not depend on the outputs, so leaving them out lets more steps share a recording.
        let (tokens, sequences) = (step.tokens.len(), step.spans.len());
        let longest = step.positions.iter().max().map_or(0, |&last| last as usize + 1);
        self.sizes = Sizes { tokens, sequences, outputs: 0, longest, ..self.capacity };
        self.run(Stage::Body)?;
        self.sizes.outputs = step.output_rows.len();
        self.run(Stage::Head)
    }

    /// Queues sampling for the output rows of `step`, which went forward last, and returns a ticket for their tokens.
    pub fn sample(&mut self, step: &Step) -> Result<usize> {
        if !step.penalties.is_empty() {
            self.run(Stage::Penalize)?;
        }
        self.run(Stage::Sample)?;
        self.backend.start_read(self.address(self.ports.sampled), self.sizes.outputs * size_of::<u32>())
    }

    /// Scores `targets` at the step's tokens from `first_row` on, appending to `logprobs` and `top_tokens`.
    pub fn score(
        &mut self,
        first_row: usize,
        targets: &[u32],
        logprobs: &mut Vec<f32>,
        top_tokens: &mut Vec<u32>,
    ) -> Result<()> {
        let rows: Vec<u32> = (first_row as u32..).take(targets.len()).collect();
        self.backend.write(self.address(self.ports.output_rows), cast_slice(&rows))?;
        self.backend.write(self.address(self.ports.targets), cast_slice(targets))?;
        self.sizes.outputs = targets.len();
        self.run(Stage::Head)?;
        self.run(Stage::Score)?;
        let done = logprobs.len();
        logprobs.resize(done + targets.len(), 0.0);
        top_tokens.resize(done + targets.len(), 0);
        self.backend.read(self.address(self.ports.logprobs), cast_slice_mut(&mut logprobs[done..]))?;
        self.backend.read(self.address(self.ports.top_tokens), cast_slice_mut(&mut top_tokens[done..]))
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
        let found = self.programs.iter().find(|(routine, _)| (routine.stage, routine.class) == (stage, class));
        let (routine, handle) = found.expect("every class within the capacity is compiled");
        let Some(profile) = &mut self.profile else {
            return self.backend.run(*handle, self.sizes);
        };
        for (step, time) in routine.steps.iter().zip(self.backend.run_timed(*handle, self.sizes)?) {
            let op = step.op.to_string();
            match profile.iter_mut().find(|timing| timing.class == class && timing.op == op) {
                Some(timing) => (timing.calls, timing.total) = (timing.calls + 1, timing.total + time),
                None => profile.push(Timing { class, op, kernel: step.kernel.clone(), calls: 1, total: time }),
            }
        }
        Ok(())
    }
}

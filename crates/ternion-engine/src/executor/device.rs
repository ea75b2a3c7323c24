//! One device's part of a loaded plan.

use std::sync::Arc;

use bytemuck::cast_slice;
use ternion_plan::{
    ALIGNMENT, Address, Backend, DType, Error, Graph, Layout, Lowered, Matrix, NoFuse, Op, OptionalInputs, Ports,
    Program, Result, Role, Sizes, Value, allocate_all, lower,
};

use crate::LoweredStage;
use crate::program::Holdings;
use crate::step::Step;

/// A device's part of one program.
struct Compiled {
    /// Of its scratch values too.
    addresses: Vec<Option<Address>>,
    /// Of each segment that is on the device.
    handles: Vec<Option<usize>>,
}

pub struct Device {
    pub backend: Box<dyn Backend>,
    /// Of the lasting values, by id.
    addresses: Vec<Option<Address>>,
    programs: Vec<Compiled>,
    inputs: OptionalInputs,
    staging: Vec<u8>,
}

impl Device {
    /// For a plan with these `inputs`. Nothing is loaded yet.
    pub fn new(backend: Box<dyn Backend>, inputs: OptionalInputs) -> Self {
        Self { backend, addresses: Vec::new(), programs: Vec::new(), inputs, staging: Vec::new() }
    }

    /// Loads the matrices of the device with this `index`.
    pub fn load_matrices(&mut self, index: usize, graph: &Graph, programs: &[LoweredStage]) -> Result<()> {
        // An empty matrix keeps the place of one that is elsewhere, since a matrix's id is its index.
        let absent = Matrix::new(0, 1, Layout::Dense(DType::F32), Arc::new(Vec::new()));
        let matrices = graph.matrices().iter().zip(Holdings::of(graph, programs, index).matrices);
        self.backend.load(&Vec::from_iter(matrices.map(|(it, is_held)| if is_held { it } else { &absent }.clone())))
    }

    /// Loads the rest of its part.
    pub fn load(
        &mut self,
        index: usize,
        graph: &Graph,
        ports: Ports,
        programs: &[LoweredStage],
        capacity: Sizes,
    ) -> Result<()> {
        let holdings = Holdings::of(graph, programs, index);
        // The step's inputs come first and in their order, so that one copy carries them all.
        let inputs = Step::default().inputs(ports).map(|(port, _)| port);
        let lasting = inputs.into_iter().chain(holdings.values.into_iter().filter(|value| !inputs.contains(value)));
        let lengths = lasting.clone().map(|value| capacity.bytes(value));
        self.addresses = vec![None; graph.values().len()];
        for (value, address) in lasting.zip(allocate_all(&mut *self.backend, lengths)?) {
            self.addresses[value.id] = Some(address);
        }
        for ((_, role), address) in graph.values().iter().zip(&self.addresses) {
            if let (Role::Constant(numbers), Some(address)) = (role, address) {
                self.backend.write(*address, cast_slice(numbers))?;
            }
        }
        let input_bytes: u64 = inputs.map(|port| capacity.bytes(port).next_multiple_of(ALIGNMENT)).iter().sum();
        self.staging.reserve(input_bytes as usize);

        let scratches = Vec::from_iter(programs.iter().map(|program| program.scratch(graph, index, capacity)));
        let buffer = self.backend.allocate(scratches.iter().map(|scratch| scratch.bytes).max().unwrap_or(0))?;
        for (program, scratch) in programs.iter().zip(scratches) {
            let mut addresses = self.addresses.clone();
            for (&id, &offset) in &scratch.offsets {
                addresses[id] = Some(Address { buffer, offset });
            }
            let handles = self.compile(index, program, &addresses, capacity)?;
            self.programs.push(Compiled { addresses, handles });
        }
        Ok(())
    }

    fn compile(
        &mut self,
        index: usize,
        program: &LoweredStage,
        addresses: &[Option<Address>],
        capacity: Sizes,
    ) -> Result<Vec<Option<usize>>> {
        let (backend, class) = (&mut *self.backend, program.class);
        let has_several = program.segments.iter().filter(|segment| segment.device == index).count() > 1;
        let shared = || backend.allocate(backend.workspace_bytes(&mut program.ops_on(index), class, capacity));
        let workspace = has_several.then(shared).transpose()?;
        let mut handles = Vec::new();
        for segment in &program.segments {
            let ops: Vec<Op> = program.steps[segment.steps.clone()].iter().map(|step| step.op.clone()).collect();
            let compile = || backend.compile(&Program { ops: &ops, class, capacity, addresses, workspace });
            handles.push((segment.device == index).then(compile).transpose()?);
        }
        Ok(handles)
    }

    /// Compiles every kernel at once. A fused op for which none compiles is then declined, and gives way to its fallback.
    pub fn compile_kernels(&mut self, index: usize, graph: &mut Graph, programs: &mut [LoweredStage]) -> Result<()> {
        let backend = &mut *self.backend;
        let ops = programs.iter().flat_map(|program| program.ops_on(index).map(|op| (op, program.class)));
        backend.anticipate(&ops.collect::<Vec<_>>())?;
        // A shortcut's kernels are its back end's own affair.
        for program in programs.iter_mut().filter(|program| program.shortcut.is_none()) {
            let mut steps = std::mem::take(&mut program.steps).into_iter();
            for segment in &mut program.segments {
                let start = program.steps.len();
                for step in steps.by_ref().take(segment.steps.len()) {
                    let kernel = if segment.device == index {
                        backend.kernel(&step.op, program.class)
                    } else {
                        Some(step.kernel)
                    };
                    match kernel {
                        Some(kernel) => {
                            program.steps.push(Lowered { kernel, op: step.op, fallback_of: step.fallback_of })
                        }
                        None => {
                            program.steps.extend(lower(graph, &[step.op], program.class, backend, NoFuse::default())?)
                        }
                    }
                }
                segment.steps = start..program.steps.len();
            }
        }
        Ok(())
    }

    /// Where it has a lasting value, if it does.
    pub fn address(&self, value: Value) -> Option<Address> {
        *self.addresses.get(value.id)?
    }

    pub fn address_in(&self, program: usize, value: Value) -> Address {
        self.programs[program].addresses[value.id].expect("what a segment sends or receives is placed")
    }

    pub fn handle(&self, program: usize, segment: usize) -> usize {
        self.programs[program].handles[segment].expect("the segment is on this device")
    }

    pub fn write_inputs(&mut self, step: &Step, ports: Ports, capacity: Sizes) -> Result<()> {
        let Some(start) = self.address(ports.output_rows) else { return Ok(()) };
        self.staging.clear();
        for (value, bytes) in step.inputs(ports).into_iter().filter(|(_, bytes)| !bytes.is_empty()) {
            assert!(bytes.len() as u64 <= capacity.bytes(value), "a step stays within the capacity");
            self.staging.resize(self.address(value).expect("every device has the inputs").offset as usize, 0);
            self.staging.extend_from_slice(bytes);
        }
        self.backend.write(start, &self.staging)?;
        self.write(ports.records, cast_slice(&step.records))?;
        self.write(ports.adapters, cast_slice(&step.adapters))?;
        self.write(ports.output_adapters, cast_slice(&step.output_adapters))?;
        self.write(ports.next_tokens, cast_slice(&step.next_tokens))?;
        self.write(ports.next_positions, cast_slice(&step.next_positions))?;
        self.write(ports.state_rows, cast_slice(&step.state_rows))?;
        self.write(ports.positions_by_length, cast_slice(&step.positions_by_length))?;
        self.write_optional_inputs(step)
    }

    fn write_optional_inputs(&mut self, step: &Step) -> Result<()> {
        let OptionalInputs { given_embeddings, coordinates, horizons, .. } = self.inputs;
        coordinates.map_or(Ok(()), |port| self.write(port, cast_slice(&step.coordinates)))?;
        horizons.map_or(Ok(()), |port| self.write(port, cast_slice(&step.horizons)))?;
        let Some([flags, rows]) = given_embeddings else { return Ok(()) };
        self.write(flags, cast_slice(&step.is_given))?;
        let Some(start) = self.address(rows) else { return Ok(()) };
        // The rows of other tokens are left as they are, since nothing comes of them.
        step.given.iter().try_for_each(|given| {
            let to = Address { offset: start.offset + (given.tokens.start * rows.row_bytes()) as u64, ..start };
            self.backend
                .write(to, cast_slice(&given.rows[given.first_row * rows.width..][..given.tokens.len() * rows.width]))
        })
    }

    /// Writes a lasting value, if it has that. Even an empty write would cut a GPU's step in two.
    pub fn write(&mut self, value: Value, bytes: &[u8]) -> Result<()> {
        self.address(value).filter(|_| !bytes.is_empty()).map_or(Ok(()), |address| self.backend.write(address, bytes))
    }

    /// `error`, with this device's name.
    pub fn blame(&self, error: Error) -> Error {
        let info = self.backend.info();
        let named = |why: String| if why.starts_with(&info.to_string()) { why } else { format!("{info}: {why}") };
        match error {
            Error::Device(why) => Error::Device(named(why)),
            Error::OutOfMemory(why) => Error::OutOfMemory(named(why)),
            Error::Weights(_) | Error::Invalid(_) | Error::Unsupported { .. } | Error::Unavailable { .. } => error,
        }
    }
}

//! The back end: memory, pipelines and programs on one device.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ternion_gpu_common::{CompileFailures, Compiling, Rejections, SelfChecking, packing};
use ternion_plan::verify::Case;
use ternion_plan::{
    Address, Backend, DType, DeviceInfo, Error, Loan, LoanTerms, Matrix, Op, Program, Result, RowClass, Rows, Sizes,
    Value, Weight,
};
use wgpu::{Buffer, BufferUsages, DeviceType};

use crate::device::Gpu;
use crate::launch::Launch;
use crate::pipelines::Pipelines;
use crate::program::{Compiled, Memory, Slicing};
use crate::queue::Queue;
use crate::select::{self, Selector};
use crate::shader::Shader;
use crate::weights::{self, Weights};
use crate::{Api, memory_size};

/// Lets a binding be rounded up to whole quads, even if its value is empty and comes last.
const PADDING: u64 = 16;

/// One GPU, through Metal or Vulkan.
pub struct WgpuBackend {
    pub(crate) queue: Queue,
    /// The kernels that failed the self-check.
    rejections: Rejections,
    compile_failures: CompileFailures<Shader>,
    pipelines: Pipelines,
    programs: Vec<Compiled>,
    buffers: Vec<Buffer>,
    weights: Weights,
    peak_memory: u64,
    pub(crate) device: Arc<Gpu>,
}

impl WgpuBackend {
    /// Opens a device. Drivers vary, so [`SelfChecking::self_check`] should come before any use of it.
    pub fn open(api: Api, ordinal: usize) -> Result<Self> {
        Self::on(Gpu::open(api, ordinal)?)
    }

    pub(crate) fn on(device: Gpu) -> Result<Self> {
        let device = Arc::new(device);
        Ok(Self {
            queue: Queue::new(device.clone())?,
            rejections: Rejections::default(),
            compile_failures: CompileFailures::default(),
            pipelines: Pipelines::default(),
            programs: Vec::new(),
            buffers: Vec::new(),
            weights: Weights::default(),
            peak_memory: 0,
            device,
        })
    }

    /// The best launches that have neither been rejected nor failed to compile, and their name.
    fn select(&self, op: &Op, class: RowClass) -> Option<(Vec<Launch>, String)> {
        Selector::choices(self.device.features, class, op).find(|(launches, name)| {
            !self.rejections.cover(op, name)
                && !self.compile_failures.include_any(launches.iter().map(|launch| &launch.shader))
        })
    }

    fn sliced(&self, op: &Op, class: RowClass, capacity: Sizes) -> Result<(Vec<Launch>, Slicing)> {
        let backend = self.info().kind;
        let most = self.device.features.binding_bytes;
        let (launches, _) = self.select(op, class).ok_or_else(|| Error::Unsupported { op: op.to_string(), backend })?;
        let slicing = Slicing::new(&launches, class, capacity, most).map_err(|what| {
            Error::OutOfMemory(format!("{backend}: `{op}` has {what}, and this device binds at most {most} bytes"))
        })?;
        Ok((launches, slicing))
    }

    fn memory_in_use(&self) -> u64 {
        self.weights.bytes() + self.buffers.iter().map(Buffer::size).sum::<u64>()
    }

    /// The shaders of `ops` have been compiled.
    fn bind(&mut self, program: &Program<'_>, ops: Vec<(Vec<Launch>, Slicing)>) -> Result<Compiled> {
        let bytes = ops.iter().map(|(_, slicing)| slicing.workspace_bytes()).max().unwrap_or(0);
        let workspace = program.workspace.map_or_else(|| self.allocate(bytes), Ok)?;
        let buffers = &self.buffers;
        let weights = &self.weights;
        let memory = Memory { program, buffers, weights, workspace: &buffers[workspace] };
        Compiled::new(&self.device, &self.pipelines, &memory, &ops)
    }
}

impl Compiling for WgpuBackend {
    type Source = Shader;

    fn compile_failures(&mut self) -> &mut CompileFailures<Shader> {
        &mut self.compile_failures
    }

    fn choice(&self, op: &Op, class: RowClass) -> Option<(String, Vec<Shader>)> {
        let (launches, name) = self.select(op, class)?;
        Some((name, launches.into_iter().map(|launch| launch.shader).collect()))
    }

    fn compile_sources(&mut self, shaders: Vec<&Shader>) -> Result<HashMap<Shader, Error>> {
        self.pipelines.prepare(&self.device, shaders)
    }
}

impl SelfChecking for WgpuBackend {
    fn rejections(&mut self) -> &mut Rejections {
        &mut self.rejections
    }

    fn code_for(&self, cases: &[Case]) -> String {
        let launches = cases.iter().filter_map(|case| self.select(&case.op, case.class())).flat_map(|(it, _)| it);
        let variants = launches.map(|launch| format!("{:?}", launch.shader));
        crate::shader::FILES.iter().map(|(_, text)| text.to_string()).chain(variants).collect()
    }

    fn forget_peak_memory(&mut self) {
        self.peak_memory = 0;
    }
}

impl Backend for WgpuBackend {
    fn info(&self) -> &DeviceInfo {
        &self.device.info
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let info = self.device.adapter.get_info();
        let driver = format!("{} {}", info.driver, info.driver_info).trim().to_owned();
        vec![("target", self.device.features.describe()), ("driver", driver)]
    }

    fn available_memory(&self) -> Result<u64> {
        Ok(memory_size::available(&self.device.adapter, self.memory_in_use()))
    }

    fn uses_host_memory(&self) -> bool {
        self.device.adapter.get_info().device_type != DeviceType::DiscreteGpu
    }

    fn largest_value(&self) -> u64 {
        self.device.features.binding_bytes.min(self.device.raw.limits().max_buffer_size - 2 * PADDING)
    }

    fn peak_memory(&self) -> u64 {
        self.peak_memory
    }

    fn runs_ahead(&self) -> bool {
        true
    }

    fn step_tokens(&self) -> usize {
        // A shorter step leaves an expert's tile half empty, and a narrow product too few workgroups.
        if !self.uses_host_memory() && self.device.features.matrix_side.is_some() { 2048 } else { 512 }
    }

    fn kernel(&self, op: &Op, class: RowClass) -> Option<String> {
        self.select(op, class).map(|(_, name)| name)
    }

    fn packed_bytes(&self, weight: Weight) -> u64 {
        packing::bytes(weight)
    }

    fn load(&mut self, matrices: &[Matrix]) -> Result<()> {
        self.weights = Weights::load(&self.device, &mut self.queue, matrices)?;
        self.peak_memory = self.peak_memory.max(self.memory_in_use());
        Ok(())
    }

    fn loan_terms(&self, layers: &[Vec<Weight>]) -> Option<LoanTerms> {
        weights::loan_terms(&self.device, layers)
    }

    fn borrow(&mut self, loan: Loan) -> Result<()> {
        self.weights.borrow(&self.device, &mut self.queue, loan)?;
        self.peak_memory = self.peak_memory.max(self.memory_in_use());
        Ok(())
    }

    fn bring(&mut self, layer: usize) -> Result<()> {
        self.weights.bring(&mut self.queue, layer)
    }

    fn allocate(&mut self, bytes: u64) -> Result<usize> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        self.buffers.push(self.device.buffer((bytes - bytes % PADDING).saturating_add(2 * PADDING), usage)?);
        self.peak_memory = self.peak_memory.max(self.memory_in_use());
        Ok(self.buffers.len() - 1)
    }

    fn clear(&mut self) -> Result<()> {
        self.programs.clear();
        self.buffers.clear();
        self.weights = Weights::default();
        self.queue.drain()
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        self.queue.write(&self.buffers[to.buffer], to.offset, bytes)
    }

    fn start_read(&mut self, from: Address, bytes: usize) -> Result<usize> {
        self.queue.start_read(&self.buffers[from.buffer], from.offset, bytes)
    }

    fn finish_read(&mut self, ticket: usize, out: &mut [u8]) -> Result<()> {
        self.queue.finish_read(ticket, out)
    }

    fn anticipate(&mut self, ops: &[(&Op, RowClass)]) -> Result<()> {
        self.compile_kernels(ops)
    }

    fn workspace_bytes(&self, ops: &mut dyn Iterator<Item = &Op>, class: RowClass, capacity: Sizes) -> u64 {
        // An op that cannot be run is refused when it is compiled.
        let sliced = ops.filter_map(|op| self.sliced(op, class, capacity).ok());
        sliced.map(|(_, slicing)| slicing.workspace_bytes()).max().unwrap_or(0)
    }

    fn compile(&mut self, program: &Program<'_>) -> Result<usize> {
        self.compile_kernels(&Vec::from_iter(program.ops.iter().map(|op| (op, program.class))))?;
        let ops =
            program.ops.iter().map(|op| self.sliced(op, program.class, program.capacity)).collect::<Result<_>>()?;
        let compiled = self.bind(program, ops)?;
        self.programs.push(compiled);
        Ok(self.programs.len() - 1)
    }

    fn run(&mut self, program: usize, sizes: Sizes) -> Result<()> {
        self.programs[program].run(&mut self.queue, sizes)?;
        self.device.check()
    }

    fn submit(&mut self) -> Result<()> {
        self.queue.flush()
    }

    fn run_timed(&mut self, program: usize, sizes: Sizes) -> Result<Vec<Duration>> {
        self.programs[program].run_timed(&self.device, &mut self.queue, sizes)
    }

    fn read_bandwidth(&mut self) -> Result<f64> {
        let peak_memory = self.peak_memory;
        let buffers = self.buffers.len();
        // Far beyond any cache, unless memory is short.
        let bytes = (self.available_memory()? / 2).min(self.largest_value()).min(1 << 30);
        let all = Value { id: 0, rows: Rows::One, width: bytes as usize / 16 * 4, dtype: DType::U32 };
        let launches = vec![select::read_all(self.device.features, all)];
        self.compile_sources(vec![&launches[0].shader])?.into_values().next().map_or(Ok(()), Err)?;
        let addresses = [Some(Address { buffer: self.allocate(bytes)?, offset: 0 })];
        let program = Program {
            ops: &[],
            class: RowClass::One,
            capacity: Sizes::default(),
            addresses: &addresses,
            workspace: None,
        };
        let slicing = Slicing::new(&launches, program.class, program.capacity, bytes).map_err(Error::OutOfMemory)?;
        let compiled = self.bind(&program, vec![(launches, slicing)]);
        self.buffers.truncate(buffers);
        self.peak_memory = peak_memory;
        let compiled = compiled?;
        let mut best = Duration::MAX;
        for _ in 0..5 {
            best = best.min(compiled.run_timed(&self.device, &mut self.queue, program.capacity)?[0]);
        }
        Ok(bytes as f64 / best.as_secs_f64())
    }
}

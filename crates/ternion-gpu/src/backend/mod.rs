//! The back end: memory, modules and programs on one GPU.

mod screens;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use ternion_gpu_common::{CompileFailures, Compiling, DiskCache, Rejections, SelfChecking, packing};
use ternion_plan::verify::Case;
use ternion_plan::{
    Address, Backend, DType, DeviceInfo, Error, Linear, Loan, LoanTerms, Matrix, Op, Program, Result, RowClass,
    SampledHead, Shortcut, Sizes, Weight, allocate_all,
};

use crate::borrower::{self, Borrower};
use crate::compiler::{Compiler, Toolchain};
use crate::driver::{Context, Copier, DeviceMemory, Module};
use crate::launch::{Arg, Base, Launch};
use crate::program::{Bound, Compiled, Programs};
use crate::select::{self, Screen, Selector};
use crate::source::Source;
use crate::target::{Family, MatrixUnits};
use crate::transfer::Transfers;
use crate::{cuda, rocm, signature};

const COUNTER_BYTES: usize = select::COUNTERS * size_of::<u32>();

/// A program's own buffer has the counters, and then one workspace that its launches use in turn.
fn own_bytes(workspaces: impl Iterator<Item = u64>) -> u64 {
    COUNTER_BYTES as u64 + workspaces.max().unwrap_or(0)
}

/// One GPU.
pub struct GpuBackend {
    context: Arc<Context>,
    pub(crate) compiler: Compiler,
    /// The kernels that failed the self-check.
    rejections: Rejections,
    compile_failures: CompileFailures<Source>,
    programs: Programs,
    borrower: Option<Borrower>,
    modules: HashMap<Source, Module>,
    transfers: Transfers,
    buffers: Vec<DeviceMemory>,
    /// The device pointer of each matrix.
    weights: Vec<u64>,
    /// For the id of a head, that of its screen. Those follow the plan's matrices.
    screens: HashMap<usize, usize>,
    peak_memory: u64,
}

impl GpuBackend {
    /// Opens an NVIDIA GPU.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::new(cuda::open(ordinal)?)
    }

    /// Opens an AMD GPU. The kernels are tested only on an emulated one, so [`SelfChecking::self_check`] should come
    /// before any use of them.
    pub fn rocm(ordinal: usize) -> Result<Self> {
        Self::new(rocm::open(ordinal)?)
    }

    fn new((context, toolchain): (Arc<Context>, Toolchain)) -> Result<Self> {
        let compiler = Compiler { toolchain, cache: DiskCache::standard() };
        let copier = match context.target.family {
            Family::Nvidia { .. } => {
                let binary = compiler.compile(&select::copy_source())?;
                // SAFETY: the binary is the compiler's output, fresh or checked against its checksum.
                Some(Copier::new(unsafe { Module::load(&context, &binary) }?)?)
            }
            Family::Amd { .. } => None,
        };
        Ok(Self {
            compiler,
            rejections: Rejections::default(),
            compile_failures: CompileFailures::default(),
            programs: Programs::default(),
            borrower: None,
            modules: HashMap::new(),
            transfers: Transfers::new(&context, copier)?,
            buffers: Vec::new(),
            weights: Vec::new(),
            screens: HashMap::new(),
            peak_memory: 0,
            context,
        })
    }

    /// The best launches that have neither been rejected nor failed to compile.
    pub(crate) fn select(&self, op: &Op, class: RowClass, capacity: Sizes) -> Option<Vec<Launch>> {
        self.select_by(Selector::new(self.context.target, class, capacity), op)
    }

    fn select_by(&self, selector: Selector, op: &Op) -> Option<Vec<Launch>> {
        selector.choices(op).find(|launches| {
            !self.rejections.cover(op, &select::kernel_name(launches))
                && !self.compile_failures.include_any(launches.iter().map(|launch| &launch.source))
        })
    }

    fn select_all(&self, program: &Program<'_>, beside_chains: bool) -> Result<Vec<Vec<Launch>>> {
        let selector =
            Selector { beside_chains, ..Selector::new(self.context.target, program.class, program.capacity) };
        let unsupported = |op: &Op| Error::Unsupported { op: op.to_string(), backend: self.info().kind };
        program.ops.iter().map(|op| self.select_by(selector, op).ok_or_else(|| unsupported(op))).collect()
    }

    /// Compiles a kernel that has no plainer one to give way to.
    fn require(&mut self, source: &Source) -> Result<()> {
        self.compile_sources(vec![source])?.into_values().next().map_or(Ok(()), Err)
    }

    fn note_memory(&mut self) {
        let own: u64 = self.buffers.iter().map(|buffer| buffer.bytes).sum();
        self.peak_memory = self.peak_memory.max(own + self.borrower.as_ref().map_or(0, Borrower::bytes));
    }
}

fn bind(modules: &HashMap<Source, Module>, mut launch: Launch, pointer: impl Fn(Arg) -> Result<Arg>) -> Result<Bound> {
    signature::check(&launch)?;
    for argument in &mut launch.args {
        argument.arg = pointer(argument.arg)?;
    }
    Ok(Bound {
        function: modules[&launch.source].function(launch.entry, launch.shared_bytes, launch.leaves_room)?,
        launch,
    })
}

impl Compiling for GpuBackend {
    type Source = Source;

    fn compile_failures(&mut self) -> &mut CompileFailures<Source> {
        &mut self.compile_failures
    }

    fn choice(&self, op: &Op, class: RowClass) -> Option<(String, Vec<Source>)> {
        let launches = self.select(op, class, Sizes::default())?;
        Some((select::kernel_name(&launches), launches.into_iter().map(|launch| launch.source).collect()))
    }

    fn compile_sources(&mut self, sources: Vec<&Source>) -> Result<HashMap<Source, Error>> {
        let new: HashSet<_> = sources.into_iter().filter(|source| !self.modules.contains_key(source)).collect();
        let mut refused = HashMap::new();
        self.compiler.compile_all(new.into_iter().collect(), |(source, compiled)| {
            match compiled {
                // SAFETY: the binary is the compiler's output, fresh or checked against its checksum.
                Ok(binary) => _ = self.modules.insert(source.clone(), unsafe { Module::load(&self.context, &binary) }?),
                Err(why) => _ = refused.insert(source.clone(), why),
            }
            Ok(())
        })?;
        Ok(refused)
    }
}

impl SelfChecking for GpuBackend {
    fn rejections(&mut self) -> &mut Rejections {
        &mut self.rejections
    }

    fn code_for(&self, cases: &[Case]) -> String {
        let Toolchain { platform, options, .. } = &self.compiler.toolchain;
        let launches = cases.iter().filter_map(|case| self.select(&case.op, case.class(), case.sizes)).flatten();
        let screens = cases.iter().filter_map(|case| Screen::find(&case.program())).map(Screen::source);
        launches
            .map(|launch| launch.source)
            .chain(screens)
            .map(|source| source.text(*platform))
            .chain(options.iter().cloned())
            .collect()
    }

    fn forget_peak_memory(&mut self) {
        self.peak_memory = 0;
    }
}

impl Backend for GpuBackend {
    fn info(&self) -> &DeviceInfo {
        &self.context.info
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let Toolchain { target, compiler, .. } = &self.compiler.toolchain;
        vec![("target", target.clone()), ("driver", self.context.driver.clone()), ("compiler", compiler.clone())]
    }

    fn available_memory(&self) -> Result<u64> {
        self.context.free_memory()
    }

    fn uses_host_memory(&self) -> bool {
        self.context.pool.is_integrated()
    }

    fn peak_memory(&self) -> u64 {
        self.peak_memory
    }

    fn runs_ahead(&self) -> bool {
        true
    }

    fn step_tokens(&self) -> usize {
        // With Hopper's large tiles, a product's last round and an expert's last tile waste much of a shorter step.
        if self.context.target.matrix_units() == Some(MatrixUnits::Warpgroups) {
            return 8192;
        }
        (12 * self.context.target.multiprocessors).next_power_of_two().clamp(512, 2048)
    }

    fn kernel(&self, op: &Op, class: RowClass) -> Option<String> {
        Some(select::kernel_name(&self.select(op, class, Sizes::default())?))
    }

    fn narrow_input(&self, linear: &Linear, class: RowClass) -> Option<DType> {
        Selector::new(self.context.target, class, Sizes::default()).narrow_input(linear)
    }

    fn packed_bytes(&self, weight: Weight) -> u64 {
        packing::bytes(weight)
    }

    fn shortcut(&self, ops: &[Op]) -> Option<Shortcut> {
        Some(self.screen(ops)?.shortcut(self.context.target))
    }

    fn load(&mut self, matrices: &[Matrix]) -> Result<()> {
        let lengths = matrices.iter().map(|it| (it.experts * it.rows * packing::row_bytes(it.layout, it.cols)) as u64);
        let starts = allocate_all(self, lengths)?;
        self.weights = starts.iter().map(|at| self.buffers[at.buffer].pointer(at.offset, 0)).collect::<Result<_>>()?;
        packing::pack_all(matrices, |matrix, offset, bytes| {
            self.transfers.write(&self.buffers[starts[matrix].buffer], starts[matrix].offset + offset, bytes)
        })
    }

    fn loan_terms(&self, layers: &[Vec<Weight>]) -> Option<LoanTerms> {
        Some(borrower::terms(layers))
    }

    fn borrow(&mut self, loan: Loan) -> Result<()> {
        self.require(&borrower::source())?;
        self.programs.flush(&self.context)?;
        let last = loan.layers.len() - 1;
        let mut borrower = Borrower::new(&self.context, &mut self.transfers, loan, |it| bind(&self.modules, it, Ok))?;
        borrower.check(last, &mut self.transfers)?;
        borrower.pointers()?.into_iter().for_each(|(id, pointer)| self.weights[id] = pointer);
        self.borrower = Some(borrower);
        self.note_memory();
        Ok(())
    }

    fn bring(&mut self, layer: usize) -> Result<()> {
        self.programs.flush(&self.context)?;
        self.borrower.as_mut().ok_or_else(|| Error::Invalid("nothing has been borrowed".into()))?.bring(layer)
    }

    fn allocate(&mut self, bytes: u64) -> Result<usize> {
        self.buffers.push(DeviceMemory::new(&self.context, bytes)?);
        self.note_memory();
        Ok(self.buffers.len() - 1)
    }

    fn clear(&mut self) -> Result<()> {
        self.programs = Programs::default();
        self.borrower = None;
        self.buffers.clear();
        self.weights.clear();
        self.screens.clear();
        self.context.synchronize()
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        self.programs.flush(&self.context)?;
        self.transfers.write(&self.buffers[to.buffer], to.offset, bytes)
    }

    fn start_read(&mut self, from: Address, bytes: usize) -> Result<usize> {
        self.programs.flush(&self.context)?;
        self.transfers.start_read(&self.buffers[from.buffer], from.offset, bytes)
    }

    fn finish_read(&mut self, ticket: usize, out: &mut [u8]) -> Result<()> {
        self.transfers.finish_read(ticket, out)
    }

    fn anticipate(&mut self, ops: &[(&Op, RowClass)]) -> Result<()> {
        self.compile_kernels(ops)
    }

    fn workspace_bytes(&self, ops: &mut dyn Iterator<Item = &Op>, class: RowClass, capacity: Sizes) -> u64 {
        let ops = Vec::from_iter(ops);
        let last = Vec::from_iter(ops[ops.len().saturating_sub(SampledHead::OPS)..].iter().copied().cloned());
        let screened = self.screen(&last).and_then(|screen| self.select_screened(screen, class, capacity));
        // An op that has no kernel is refused when it is compiled.
        let launches = ops.into_iter().filter_map(|op| self.select(op, class, capacity)).chain(screened).flatten();
        own_bytes(launches.map(|it| it.workspace_bytes))
    }

    fn compile(&mut self, program: &Program<'_>) -> Result<usize> {
        self.compile_kernels(&Vec::from_iter(program.ops.iter().map(|op| (op, program.class))))?;
        let mut ops = self.select_all(program, true)?;
        let mut chains = select::chains(self.context.target, program, &ops);
        if chains.is_empty() && program.class == RowClass::One {
            let roomy = self.select_all(program, false)?;
            if self.compile_sources(roomy.iter().flatten().map(|launch| &launch.source).collect())?.is_empty() {
                ops = roomy;
            }
        }
        self.use_screen(program, &mut ops)?;
        let refused = self.compile_sources(chains.iter().map(|(_, launch)| &launch.source).collect())?;
        if let Some(why) = refused.values().next() {
            tracing::info!("{why}");
            tracing::warn!("a chain of products does not compile for this GPU, so each is launched by itself");
            chains.retain(|(_, launch)| !refused.contains_key(&launch.source));
        }

        let bytes = own_bytes(ops.iter().flatten().map(|launch| launch.workspace_bytes));
        let own = program.workspace.map_or_else(|| self.allocate(bytes), Ok)?;
        self.write(Address { buffer: own, offset: 0 }, &[0; COUNTER_BYTES])?;
        let place = |value| {
            let Address { buffer, offset } = program.address(value);
            self.buffers[buffer].pointer(offset, program.capacity.bytes(value))
        };
        let pointer = |arg: Arg| match arg {
            Arg::Value(value) => place(value).map(Arg::Pointer),
            Arg::Weight(weight) => Ok(Arg::Pointer(self.weights[weight.id])),
            Arg::Counters => self.buffers[own].pointer(0, 0).map(Arg::Pointer),
            Arg::Workspace(offset) => self.buffers[own].pointer(COUNTER_BYTES as u64 + offset, 0).map(Arg::Pointer),
            Arg::Map(base, boxes) => {
                let start = match base {
                    Base::Weight(weight) => self.weights[weight.id],
                    Base::Value(value) => place(value)?,
                    Base::Workspace => self.buffers[own].pointer(COUNTER_BYTES as u64, 0)?,
                };
                self.context.encode_map(start, boxes).map(Arg::Encoded)
            }
            Arg::Pointer(_)
            | Arg::Encoded(_)
            | Arg::Counted
            | Arg::Wide(_)
            | Arg::Word(_)
            | Arg::Float(_)
            | Arg::RowsOf(_)
            | Arg::Sequences
            | Arg::Singles => Ok(arg),
        };
        let bind_all =
            |launches: Vec<Launch>| launches.into_iter().map(|it| bind(&self.modules, it, pointer)).collect();
        let ops = ops.into_iter().map(bind_all).collect::<Result<_>>()?;
        let chains = chains.into_iter().map(|(ops, launch)| Ok((ops, bind(&self.modules, launch, pointer)?)));
        self.programs.compiled.push(Compiled { ops, chains: chains.collect::<Result<_>>()? });
        Ok(self.programs.compiled.len() - 1)
    }

    fn run(&mut self, program: usize, sizes: Sizes) -> Result<()> {
        self.programs.queue(&self.context, program, select::coarsened(sizes))
    }

    fn rehearse(&mut self, programs: &[(usize, Sizes)]) -> Result<()> {
        let step = Vec::from_iter(programs.iter().map(|&(program, sizes)| (program, select::coarsened(sizes))));
        self.programs.rehearse(&self.context, &step)
    }

    fn submit(&mut self) -> Result<()> {
        self.programs.flush(&self.context)
    }

    fn run_timed(&mut self, program: usize, sizes: Sizes) -> Result<Vec<Duration>> {
        self.programs.flush(&self.context)?;
        self.programs.compiled[program].run_timed(&self.context, sizes)
    }

    fn read_bandwidth(&mut self) -> Result<f64> {
        // Far beyond any L2, unless memory is short.
        let memory = DeviceMemory::new(&self.context, (self.available_memory()? / 2).min(2 << 30))?;
        let launch = select::read_all(self.context.target, memory.pointer(0, memory.bytes)?, memory.bytes);
        self.require(&launch.source)?;
        let program = Compiled { ops: vec![vec![bind(&self.modules, launch, Ok)?]], chains: Vec::new() };
        let mut best = Duration::MAX;
        for _ in 0..5 {
            best = best.min(program.run_timed(&self.context, Sizes::default())?[0]);
        }
        Ok(memory.bytes as f64 / best.as_secs_f64())
    }
}

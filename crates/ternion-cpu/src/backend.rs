//! The back end: buffers, programs, and a queue that is always empty because each call finishes its work.

use std::time::{Duration, Instant};

use ternion_host as host;
use ternion_plan::{
    Address, Backend, BackendKind, DeviceInfo, Error, Loan, Matrix, Op, Program, Result, RowClass, SampledHead,
    Shortcut, Sizes, Weight,
};

use crate::frame::{Frame, Places, bounds};
use crate::kernels::{self, Context};
use crate::pool::{Leads, Pool};
use crate::region::{Pages, Region};
use crate::simd::{Target, with_simd};
use crate::weights::{MatrixShape, Weights};
use crate::workspace::Workspace;
use crate::{Isa, Threads};

/// The shared scratch to start with, which is enough to decode.
const WORKSPACE_BYTES: usize = 16 << 20;
/// Likewise for indices.
const LEDGER_BYTES: usize = 256 << 10;

struct Compiled {
    ops: Vec<Op>,
    screened_head: Option<SampledHead>,
    places: Places,
    /// For each op, those of the next product.
    leads: Vec<Option<Leads>>,
}

/// A copy to the host, whose room is reused once it has been collected.
#[derive(Default)]
struct Ticket {
    bytes: Vec<u8>,
    pending: bool,
}

/// The processor, and the memory that this process is allowed. It starts no threads.
pub fn device_info() -> DeviceInfo {
    DeviceInfo { kind: BackendKind::Cpu, ordinal: 0, name: host::processor_name(), memory_bytes: host::memory().total }
}

/// The host processor.
pub struct CpuBackend {
    info: DeviceInfo,
    isa: Isa,
    target: Target,
    pool: Pool,
    workspace: Workspace,
    ledger: Workspace,
    weights: Weights,
    buffers: Vec<Region>,
    programs: Vec<Compiled>,
    tickets: Vec<Ticket>,
    may_round: bool,
    is_abandoned: Option<Box<dyn Fn() -> bool + Send>>,
}

impl CpuBackend {
    /// Starts the threads: by default, one for each core that this process may use, with the fastest [`Isa`] it has.
    pub fn new(threads: Option<usize>, isa: Option<Isa>) -> Result<Self> {
        Self::on(&Threads::new(threads), isa)
    }

    /// Likewise, on threads that other back ends may use too.
    pub fn on(threads: &Threads, isa: Option<Isa>) -> Result<Self> {
        let isa = isa.unwrap_or_else(Isa::best);
        let target = Target::detect(isa).ok_or_else(|| Error::Unavailable {
            backend: BackendKind::Cpu,
            reason: format!("this processor lacks {isa}; the best that it has is {}", Isa::best()),
        })?;
        Ok(Self {
            info: device_info(),
            isa,
            target,
            pool: Pool::on(threads)?,
            workspace: Workspace::with_capacity(WORKSPACE_BYTES)?,
            ledger: Workspace::with_capacity(LEDGER_BYTES)?,
            weights: Weights::none()?,
            buffers: Vec::new(),
            programs: Vec::new(),
            tickets: Vec::new(),
            may_round: false,
            is_abandoned: None,
        })
    }

    /// A step of many tokens is bound by arithmetic, and has none.
    fn leads(&self, program: &Program<'_>, screened_head: Option<SampledHead>) -> Vec<Option<Leads>> {
        let placement = self.pool.placement();
        let mut leads = vec![None; program.ops.len()];
        for (index, op) in program.ops.iter().enumerate().skip(1).rev() {
            leads[index - 1] = match op.operands().weights.is_empty() {
                _ if program.class == RowClass::Many || screened_head.is_some_and(|head| head.first_op == index) => {
                    None
                }
                true => leads[index].clone(),
                false => kernels::leads_of_op(&placement, &self.weights, op, program.class),
            };
        }
        leads
    }

    fn run_ops(&mut self, program: usize, sizes: Sizes, mut after_each: impl FnMut()) -> Result<()> {
        let Self { target, pool, workspace, ledger, weights, buffers, programs, may_round, is_abandoned, .. } = self;
        let compiled = programs.get(program).ok_or_else(|| Error::Invalid(format!("there is no program {program}")))?;
        let counts =
            |it: Sizes| [it.tokens, it.sequences, it.outputs, it.blocks[0], it.blocks[1], it.table_entries, it.records];
        let capacity = compiled.places.capacity;
        if counts(sizes).into_iter().zip(counts(capacity)).any(|(count, most)| count > most) {
            return Err(Error::Invalid(format!("a step of {sizes:?} exceeds its program's {capacity:?}")));
        }
        let pool = &mut *pool.turn();
        for (index, op) in compiled.ops.iter().enumerate() {
            if is_abandoned.as_ref().is_some_and(|is_abandoned| is_abandoned()) {
                return Err(Error::Invalid("the step was abandoned".into()));
            }
            pool.lead_to(compiled.leads[index].clone());
            let frame = &Frame::new(buffers, &compiled.places, sizes);
            with_simd!(*target, simd => {
                let context = Context { simd, pool, workspace, ledger, weights, frame, may_round: *may_round };
                match compiled.screened_head.filter(|head| head.first_op == index) {
                    Some(head) => kernels::screened_logits(context, head),
                    None => kernels::run(context, op),
                }
            })?;
            after_each();
        }
        Ok(())
    }
}

impl Backend for CpuBackend {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        vec![("target", self.isa.to_string()), ("threads", self.pool.threads().to_string())]
    }

    fn available_memory(&self) -> Result<u64> {
        Ok(host::memory().available)
    }

    fn uses_host_memory(&self) -> bool {
        true
    }

    fn commits_memory_lazily(&self) -> bool {
        true
    }

    fn peak_memory(&self) -> u64 {
        host::peak_resident_bytes().unwrap_or(0)
    }

    fn runs_ahead(&self) -> bool {
        false
    }

    fn kernel(&self, op: &Op, class: RowClass) -> Option<String> {
        let name = with_simd!(self.target, simd => kernels::name(simd, op, class))?;
        Some(format!("{name}.{}", self.isa))
    }

    fn packed_bytes(&self, weight: Weight) -> u64 {
        MatrixShape::of(weight).map_or(weight.bytes(), MatrixShape::bytes)
    }

    fn shortcut(&self, ops: &[Op]) -> Option<Shortcut> {
        let (_, shortcut) = kernels::screened_head(ops)?;
        Some(Shortcut { kernel: format!("{}.{}", shortcut.kernel, self.isa), ..shortcut })
    }

    fn load(&mut self, matrices: &[Matrix]) -> Result<()> {
        // Any earlier matrices go first, so that the two sets are never resident together.
        self.weights = Weights::none()?;
        self.weights = Weights::load(&mut self.pool.turn(), matrices, host::memory().available)?;
        Ok(())
    }

    fn lend(&self, layers: &[Vec<Weight>]) -> Result<Loan> {
        self.weights.lend(layers)
    }

    fn allocate(&mut self, bytes: u64) -> Result<usize> {
        self.buffers.push(Region::new(bytes, Pages::Small)?);
        Ok(self.buffers.len() - 1)
    }

    fn clear(&mut self) -> Result<()> {
        self.buffers.clear();
        self.programs.clear();
        self.tickets.clear();
        self.weights = Weights::none()?;
        Ok(())
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        let range = bounds(&self.buffers, to, bytes.len())?;
        self.buffers[to.buffer][range].copy_from_slice(bytes);
        Ok(())
    }

    fn start_read(&mut self, from: Address, bytes: usize) -> Result<usize> {
        let range = bounds(&self.buffers, from, bytes)?;
        let index = self.tickets.iter().position(|ticket| !ticket.pending).unwrap_or_else(|| {
            self.tickets.push(Ticket::default());
            self.tickets.len() - 1
        });
        let ticket = &mut self.tickets[index];
        ticket.bytes.clear();
        ticket.bytes.try_reserve(bytes).map_err(|_| Error::OutOfMemory(format!("cannot copy {bytes} bytes")))?;
        ticket.bytes.extend_from_slice(&self.buffers[from.buffer][range]);
        ticket.pending = true;
        Ok(index)
    }

    fn finish_read(&mut self, ticket: usize, out: &mut [u8]) -> Result<()> {
        let read = self.tickets.get_mut(ticket).filter(|read| read.pending && read.bytes.len() == out.len());
        let read = read.ok_or_else(|| Error::Invalid(format!("no read of {} bytes has ticket {ticket}", out.len())))?;
        out.copy_from_slice(&read.bytes);
        read.pending = false;
        Ok(())
    }

    fn read(&mut self, from: Address, out: &mut [u8]) -> Result<()> {
        let range = bounds(&self.buffers, from, out.len())?;
        out.copy_from_slice(&self.buffers[from.buffer][range]);
        Ok(())
    }

    fn compile(&mut self, program: &Program<'_>) -> Result<usize> {
        let places = Places { addresses: program.addresses.to_vec(), capacity: program.capacity };
        for operands in program.ops.iter().map(Op::operands) {
            for &value in operands.reads.iter().chain(&operands.writes).chain(&operands.room) {
                places.locate(&self.buffers, value, program.capacity)?;
            }
            operands.weights.iter().try_for_each(|&weight| self.weights.get(weight).map(drop))?;
        }
        let screened_head = kernels::screened_head(program.ops).map(|(head, _)| head);
        if let Some(head) = screened_head {
            with_simd!(self.target, simd => self.weights.add_screen(simd, &mut self.pool.turn(), head.segment.weight))?;
        }
        let leads = self.leads(program, screened_head);
        self.programs.push(Compiled { ops: program.ops.to_vec(), screened_head, places, leads });
        Ok(self.programs.len() - 1)
    }

    fn run(&mut self, program: usize, sizes: Sizes) -> Result<()> {
        self.run_ops(program, sizes, || {})
    }

    fn allow_rounding(&mut self) {
        self.may_round = true;
    }

    fn watch(&mut self, is_abandoned: Box<dyn Fn() -> bool + Send>) {
        self.is_abandoned = Some(is_abandoned);
    }

    fn run_timed(&mut self, program: usize, sizes: Sizes) -> Result<Vec<Duration>> {
        let mut times = Vec::new();
        let mut start = Instant::now();
        self.run_ops(program, sizes, || {
            times.push(start.elapsed());
            start = Instant::now();
        })?;
        Ok(times)
    }

    fn read_bandwidth(&mut self) -> Result<f64> {
        with_simd!(self.target, simd => kernels::read_bandwidth(simd, &mut self.pool.turn(), &self.weights))
    }
}

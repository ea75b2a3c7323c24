//! A back end that tests can hobble, pause and break.

use std::time::Duration;

use ternion_cpu::CpuBackend;
use ternion_plan::{
    Address, Backend, DeviceInfo, Loan, LoanTerms, Matrix, Op, Program, Result, RowClass, Shortcut, Sizes, Weight,
};

/// The CPU under another kind's name, with only some of its kernels. Like a GPU, it has steps queued ahead.
pub struct Limited {
    cpu: CpuBackend,
    info: DeviceInfo,
    offers: fn(&Op) -> bool,
    pub executes: bool,
    pub largest_value: u64,
    /// Stands in for the memory that the host has free.
    pub available_memory: Option<u64>,
    /// Called before the body of each step, which its error fails.
    pub before_step: Box<dyn FnMut() -> Result<()> + Send>,
    /// May put a token in place of the one that a lone sequence sampled.
    pub next_token: Box<dyn FnMut() -> Option<u32> + Send>,
    /// With a model's matrices it can borrow. It loads them all, and only checks that each is brought before its use.
    pub lendable: Option<Vec<Matrix>>,
    /// How many layers' worth of memory that takes.
    pub loan_slots: u64,
    /// Called with each layer that is brought.
    pub on_bring: Box<dyn FnMut(usize) + Send>,
    /// The ids of the matrices that are its own, of each lent layer's, and of each program's.
    own: Vec<usize>,
    lent: Vec<Vec<usize>>,
    needed: Vec<Vec<usize>>,
    brought: Option<usize>,
}

impl Limited {
    pub fn new(offers: fn(&Op) -> bool) -> Self {
        let cpu = CpuBackend::new(Some(2), None).unwrap();
        Self {
            info: DeviceInfo { kind: ternion_plan::BackendKind::Vulkan, ..cpu.info().clone() },
            cpu,
            offers,
            executes: true,
            largest_value: u64::MAX,
            available_memory: None,
            before_step: Box::new(|| Ok(())),
            next_token: Box::new(|| None),
            lendable: None,
            loan_slots: 0,
            on_bring: Box::new(drop),
            own: Vec::new(),
            lent: Vec::new(),
            needed: Vec::new(),
            brought: None,
        }
    }
}

impl Backend for Limited {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }
    fn details(&self) -> Vec<(&'static str, String)> {
        self.cpu.details()
    }
    fn kernel(&self, op: &Op, class: RowClass) -> Option<String> {
        self.cpu.kernel(op, class).filter(|_| (self.offers)(op))
    }
    fn compile(&mut self, program: &Program<'_>) -> Result<usize> {
        assert!(program.ops.iter().all(self.offers), "a declined op was compiled");
        self.needed.push(program.ops.iter().flat_map(|op| op.operands().weights).map(|weight| weight.id).collect());
        self.cpu.compile(program)
    }
    fn run(&mut self, program: usize, sizes: Sizes) -> Result<()> {
        let is_at_hand = |id| self.own.contains(id) || self.brought.is_some_and(|it| self.lent[it].contains(id));
        assert!(self.needed[program].iter().all(is_at_hand), "a matrix was not brought");
        if sizes.outputs == 0 {
            (self.before_step)()?;
        }
        if self.executes { self.cpu.run(program, sizes) } else { Ok(()) }
    }
    fn largest_value(&self) -> u64 {
        self.largest_value
    }
    fn runs_ahead(&self) -> bool {
        true
    }
    fn available_memory(&self) -> Result<u64> {
        self.available_memory.map_or_else(|| self.cpu.available_memory(), Ok)
    }
    fn uses_host_memory(&self) -> bool {
        self.cpu.uses_host_memory()
    }
    fn peak_memory(&self) -> u64 {
        self.cpu.peak_memory()
    }
    fn packed_bytes(&self, weight: Weight) -> u64 {
        self.cpu.packed_bytes(weight)
    }
    fn shortcut(&self, ops: &[Op]) -> Option<Shortcut> {
        self.cpu.shortcut(ops).filter(|_| ops.iter().all(self.offers))
    }
    fn load(&mut self, matrices: &[Matrix]) -> Result<()> {
        self.own = (0..matrices.len()).filter(|&id| matrices[id].rows > 0).collect();
        let all = matrices.iter().enumerate().map(|(id, it)| self.lendable.iter().flatten().nth(id).unwrap_or(it));
        self.cpu.load(&Vec::from_iter(all.cloned()))
    }
    fn loan_terms(&self, layers: &[Vec<Weight>]) -> Option<LoanTerms> {
        let bytes =
            layers.iter().map(|layer| layer.iter().map(|&it| self.loan_slots * self.packed_bytes(it)).sum()).max()?;
        self.lendable.is_some().then_some(LoanTerms { bytes, products_per_byte: 40.0 })
    }
    fn borrow(&mut self, loan: Loan) -> Result<()> {
        self.lent = loan.layers.iter().map(|layer| layer.iter().map(|lent| lent.weight.id).collect()).collect();
        assert!(self.lent.iter().flatten().all(|id| !self.own.contains(id)), "a lent matrix was loaded too");
        Ok(())
    }
    fn bring(&mut self, layer: usize) -> Result<()> {
        self.brought = Some(layer);
        (self.on_bring)(layer);
        Ok(())
    }
    fn allocate(&mut self, bytes: u64) -> Result<usize> {
        self.cpu.allocate(bytes)
    }
    fn clear(&mut self) -> Result<()> {
        self.needed.clear();
        self.cpu.clear()
    }
    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        self.cpu.write(to, bytes)
    }
    fn start_read(&mut self, from: Address, bytes: usize) -> Result<usize> {
        if let Some(token) = (bytes == size_of::<u32>()).then(&mut self.next_token).flatten() {
            self.cpu.write(from, &token.to_ne_bytes())?;
        }
        self.cpu.start_read(from, bytes)
    }
    fn finish_read(&mut self, ticket: usize, out: &mut [u8]) -> Result<()> {
        self.cpu.finish_read(ticket, out)
    }
    fn run_timed(&mut self, program: usize, sizes: Sizes) -> Result<Vec<Duration>> {
        self.cpu.run_timed(program, sizes)
    }
    fn read_bandwidth(&mut self) -> Result<f64> {
        self.cpu.read_bandwidth()
    }
}

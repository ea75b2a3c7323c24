//! What a back end must offer: memory, the basic ops, and an ordered queue of work.

use std::fmt;
use std::time::Duration;

use crate::{
    BackendKind, DType, Error, Linear, Loan, LoanTerms, Matrix, Op, Result, RowClass, Shortcut, Sizes, Value, Weight,
};

/// Every value starts at a multiple of this many bytes into its buffer, and buffers are aligned likewise.
pub const ALIGNMENT: u64 = 256;

/// A device, as users see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    /// Its back end.
    pub kind: BackendKind,
    /// Its index among that back end's devices.
    pub ordinal: usize,
    /// Its product name.
    pub name: String,
    /// All of its memory.
    pub memory_bytes: u64,
}

/// As users name it: `cpu`, or such as `cuda:0`.
impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let index = if self.kind == BackendKind::Cpu { String::new() } else { format!(":{}", self.ordinal) };
        f.pad(&format!("{}{index}", self.kind))
    }
}

/// A place in device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// What [`Backend::allocate`] returned.
    pub buffer: usize,
    /// Bytes from its start.
    pub offset: u64,
}

/// Ops with their values placed, ready to compile.
pub struct Program<'a> {
    /// The ops in order. The back end has named a kernel for each.
    pub ops: &'a [Op],
    /// The class that they were chosen for.
    pub class: RowClass,
    /// The largest sizes that it may run with, which each value has room for.
    pub capacity: Sizes,
    /// Where each value lies, by id. Those that the ops do not touch may have no place.
    pub addresses: &'a [Option<Address>],
    /// A buffer of [`Backend::workspace_bytes`] or more, which other programs use in turn. Otherwise it gets its own.
    pub workspace: Option<usize>,
}

impl Program<'_> {
    /// Where an operand of one of the ops lies.
    pub fn address(&self, value: Value) -> Address {
        self.addresses[value.id].expect("every operand is placed")
    }
}

/// One device. Writes, runs and reads take effect in the order that they are called.
pub trait Backend: Send {
    /// The device.
    fn info(&self) -> &DeviceInfo;

    /// What else a bug report needs, by name: such as the versions of the driver and the compiler.
    fn details(&self) -> Vec<(&'static str, String)>;

    /// The bytes that could be allocated now.
    fn available_memory(&self) -> Result<u64>;

    /// Whether its memory is the host's, which other programs need too. So it is for the CPU and for integrated
    /// GPUs, which get smaller batches and drafts for it.
    fn uses_host_memory(&self) -> bool;

    /// Whether a buffer takes memory only as it is written, so that it pays to leave part of a cache untouched.
    fn commits_memory_lazily(&self) -> bool {
        false
    }

    /// The most bytes that a kernel can address in a value whose rows are not the step's, such as a cache. A buffer
    /// of several values should be no larger.
    fn largest_value(&self) -> u64 {
        u64::MAX
    }

    /// The most memory that has been in use at once.
    fn peak_memory(&self) -> u64;

    /// Whether [`Self::run`] returns before the work is done, so that it pays to queue a step ahead.
    fn runs_ahead(&self) -> bool;

    /// The tokens that a step needs to keep the device's multipliers busy.
    fn step_tokens(&self) -> usize {
        512
    }

    /// The name of the kernel that would run `op` on this class of rows, or `None` to decline it.
    fn kernel(&self, op: &Op, class: RowClass) -> Option<String>;

    /// A float type that it would rather have the input of `linear` in, since it rounds that at least as far itself.
    fn narrow_input(&self, _linear: &Linear, _class: RowClass) -> Option<DType> {
        None
    }

    /// The bytes that `weight` takes in this back end's packing.
    fn packed_bytes(&self, weight: Weight) -> u64;

    /// Its own way to run the end of `ops`, which lead from hidden states to tokens, if it has one.
    fn shortcut(&self, _ops: &[Op]) -> Option<Shortcut> {
        None
    }

    /// The bytes that a program of `ops` takes for itself, beyond their operands.
    fn workspace_bytes(&self, _ops: &mut dyn Iterator<Item = &Op>, _class: RowClass, _capacity: Sizes) -> u64 {
        0
    }

    /// Packs a plan's matrices, whose indices are their [`Weight::id`].
    fn load(&mut self, matrices: &[Matrix]) -> Result<()>;

    /// Lends these of its loaded matrices. Only the CPU does.
    fn lend(&self, _layers: &[Vec<Weight>]) -> Result<Loan> {
        Err(Error::Invalid(format!("{} lends no weights", self.info())))
    }

    /// What borrowing `layers` would cost it, or `None` if it borrows nothing.
    fn loan_terms(&self, _layers: &[Vec<Weight>]) -> Option<LoanTerms> {
        None
    }

    /// Gives the layers of `loan` one place, which they take in turn. It comes after [`Self::load`], which was given
    /// empty matrices for them, and before any program that uses them is compiled.
    fn borrow(&mut self, _loan: Loan) -> Result<()> {
        Err(Error::Invalid(format!("{} borrows no weights", self.info())))
    }

    /// Queues putting a layer of the loan in that place. It may also start to fetch the next.
    fn bring(&mut self, _layer: usize) -> Result<()> {
        Err(Error::Invalid(format!("{} borrows no weights", self.info())))
    }

    /// Allocates a buffer whose contents are unspecified. It may be empty.
    fn allocate(&mut self, bytes: u64) -> Result<usize>;

    /// Frees every matrix, buffer and program.
    fn clear(&mut self) -> Result<()>;

    /// Copies `bytes` to the device. The caller may reuse them at once.
    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()>;

    /// Queues a copy to the host, and returns a ticket for [`Self::finish_read`].
    fn start_read(&mut self, from: Address, bytes: usize) -> Result<usize>;

    /// Waits for that copy, and for nothing queued after it. `out` has the length that was asked for.
    fn finish_read(&mut self, ticket: usize, out: &mut [u8]) -> Result<()>;

    /// Hears of ops that programs are about to use, so that their kernels can be compiled all at once. One that does
    /// not compile may give way, so [`Self::kernel`] can afterwards name another, or decline a fused op.
    fn anticipate(&mut self, _ops: &[(&Op, RowClass)]) -> Result<()> {
        Ok(())
    }

    /// Prepares `program` for replay, and returns its handle.
    fn compile(&mut self, program: &Program<'_>) -> Result<usize>;

    /// Queues a compiled program. `sizes` fits its class and capacity, or has no rows at all.
    fn run(&mut self, program: usize, sizes: Sizes) -> Result<()>;

    /// Says that these programs will be run together, with these sizes. A back end that records its steps does so now.
    fn rehearse(&mut self, _programs: &[(usize, Sizes)]) -> Result<()> {
        Ok(())
    }

    /// Starts the programs that it has held back to send with later ones, since the host has other work to do first.
    fn submit(&mut self) -> Result<()> {
        Ok(())
    }

    /// Lets products [round their input](crate::InputPrecision::Float) to 16-bit weights' type, on a back end that does not unasked.
    fn allow_rounding(&mut self) {}

    /// Lets a run fail midway once `is_abandoned`. Only a back end whose runs may take minutes needs to ask.
    fn watch(&mut self, _is_abandoned: Box<dyn Fn() -> bool + Send>) {}

    /// Runs a program to its end, one op at a time, and returns how long each took.
    fn run_timed(&mut self, program: usize, sizes: Sizes) -> Result<Vec<Duration>>;

    /// Measures how many bytes a second the device reads from its memory. Matrices may be loaded, and the
    /// measurement adds little to [`Self::peak_memory`].
    fn read_bandwidth(&mut self) -> Result<f64>;

    /// Copies from the device, and waits.
    fn read(&mut self, from: Address, out: &mut [u8]) -> Result<()> {
        let ticket = self.start_read(from, out.len())?;
        self.finish_read(ticket, out)
    }
}

//! One kernel launch, described without a device.

use std::ops::RangeInclusive;

use ternion_plan::{Error, Result, Sizes, Value, Weight};

use crate::driver::{Boxes, TensorMap};
use crate::select::Link;
use crate::source::Source;

/// The most blocks along a grid's second axis. Kernels that loop over their work use it for the first too.
pub const GRID_AXIS_LIMIT: usize = 65_535;

/// A kernel's parameter, or a field of one.
#[derive(Clone, Copy, Debug)]
pub enum Arg {
    /// A pointer to a value.
    Value(Value),
    /// A pointer to a packed matrix.
    Weight(Weight),
    /// A pointer this far into memory that the op's launches share, and that the next op reuses.
    Workspace(u64),
    /// A pointer to words that are zero between launches, of which there are `select::COUNTERS`.
    Counters,
    /// A device address, which is what the others become once they are bound.
    Pointer(u64),
    Wide(u64),
    Word(u32),
    Float(f32),
    /// A word: the rows that this value has in the step.
    RowsOf(Value),
    /// A word: the sequences in the step.
    Sequences,
    /// The step's [`Sizes::singles`], as a word.
    Singles,
    /// A word: what [`Launch::counting`] makes of the step's sizes.
    Counted,
    /// A `TensorMap` of `bulk_copy.cuh`, for the matrix at an offset from here.
    Map(Base, Boxes),
    /// What that becomes once it is bound.
    Encoded(TensorMap),
}

/// The memory that an [`Arg::Map`] describes.
#[derive(Clone, Copy, Debug)]
pub enum Base {
    Weight(Weight),
    Value(Value),
    Workspace,
}

impl Arg {
    pub const NULL: Self = Self::Pointer(0);
}

impl From<Value> for Arg {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl From<Option<Value>> for Arg {
    fn from(value: Option<Value>) -> Self {
        value.map_or(Self::NULL, Self::Value)
    }
}

impl From<usize> for Arg {
    fn from(count: usize) -> Self {
        Self::Word(count.try_into().expect("ops with wider operands are declined"))
    }
}

impl From<bool> for Arg {
    fn from(flag: bool) -> Self {
        Self::Word(flag.into())
    }
}

impl From<f32> for Arg {
    fn from(number: f32) -> Self {
        Self::Float(number)
    }
}

/// An [`Arg`] under the name that its kernel declares, to which [`crate::signature::check`] holds it.
#[derive(Clone, Copy, Debug)]
pub struct Argument {
    /// The parameter that it is a field of, if that is a struct.
    pub parent: Option<&'static str>,
    pub name: &'static str,
    pub arg: Arg,
}

/// A list of [`Argument`]s, written like the fields of a struct.
macro_rules! args {
    (@value $name:ident) => { $name };
    (@value $name:ident $value:expr) => { $value };
    ($($name:ident $(: $value:expr)?),* $(,)?) => {
        vec![$($crate::launch::Argument {
            parent: None,
            name: stringify!($name),
            arg: $crate::launch::Arg::from($crate::launch::args!(@value $name $($value)?)),
        }),*]
    };
}
pub(crate) use args;

/// Makes `fields` those of the parameter `parent`.
pub fn fields_of(parent: &'static str, fields: Vec<Argument>) -> Vec<Argument> {
    fields.into_iter().map(|field| Argument { parent: Some(parent), ..field }).collect()
}

type Grid = Box<dyn Fn(&Sizes) -> [usize; 2] + Send>;

/// A kernel, its arguments, and its grid for any step.
pub struct Launch {
    pub source: Source,
    pub entry: &'static str,
    pub threads: usize,
    /// Dynamic shared memory.
    pub shared_bytes: usize,
    /// How much of [`Arg::Workspace`] it uses.
    pub workspace_bytes: u64,
    pub args: Vec<Argument>,
    /// The products that it has, if it is a chain of them.
    pub links: Vec<Link>,
    /// Whether its blocks wait for one another, and so must all be resident at once.
    pub is_cooperative: bool,
    /// Whether the blocks along its grid's second axis form a cluster.
    pub is_clustered: bool,
    /// Whether it leaves shared memory as large as it can be, at the cost of L1. A multiprocessor has to fall idle to change that
    /// split, so a chain could not otherwise start beside it.
    pub leaves_room: bool,
    grid: Grid,
    count: Box<dyn Fn(&Sizes) -> usize + Send>,
}

impl Launch {
    /// A step for which `grid` is empty does not launch the kernel.
    pub fn new(
        source: Source,
        entry: &'static str,
        threads: usize,
        args: Vec<Argument>,
        grid: impl Fn(&Sizes) -> [usize; 2] + Send + 'static,
    ) -> Self {
        Self {
            source,
            entry,
            threads,
            shared_bytes: 0,
            workspace_bytes: 0,
            args,
            links: Vec::new(),
            is_cooperative: false,
            is_clustered: false,
            leaves_room: false,
            grid: Box::new(grid),
            count: Box::new(|_| 0),
        }
    }

    /// Sets [`Self::leaves_room`]. That is a setting of the kernel, so it gets a module of its own.
    pub fn leaving_room(self) -> Self {
        Self { source: self.source.define("LEAVES_ROOM", true), leaves_room: true, ..self }
    }

    /// Says what its [`Arg::Counted`] is.
    pub fn counting(self, count: impl Fn(&Sizes) -> usize + Send + 'static) -> Self {
        Self { count: Box::new(count), ..self }
    }

    /// Its [`Arg::Counted`] in a step.
    pub fn count(&self, sizes: &Sizes) -> usize {
        (self.count)(sizes)
    }

    /// For a kernel that uses `FOR_EACH_ROW` over the rows of `value`.
    pub fn per_row(source: Source, entry: &'static str, threads: usize, value: Value, args: Vec<Argument>) -> Self {
        Self::new(source, entry, threads, args, move |sizes| [sizes.rows(value).min(GRID_AXIS_LIMIT), 1])
    }

    /// For a kernel that uses `FOR_EACH_ELEMENT` over `value`.
    pub fn per_element(source: Source, entry: &'static str, value: Value, args: Vec<Argument>) -> Self {
        const THREADS: usize = 256;
        let blocks = move |sizes: &Sizes| (sizes.rows(value) * value.width).div_ceil(THREADS).min(GRID_AXIS_LIMIT);
        Self::new(source, entry, THREADS, args, move |sizes| [blocks(sizes), 1])
    }

    /// Gives the parameter `name` another argument.
    pub fn redirected(mut self, name: &str, arg: Arg) -> Self {
        self.args.iter_mut().filter(|it| (it.parent, it.name) == (None, name)).for_each(|it| it.arg = arg);
        self
    }

    /// Leaves out the other steps.
    pub fn only_if(self, applies: impl Fn(&Sizes) -> bool + Send + 'static) -> Self {
        let grid = self.grid;
        Self { grid: Box::new(move |sizes| if applies(sizes) { grid(sizes) } else { [0; 2] }), ..self }
    }

    /// Gives it the grid of a step that has only the first `tokens` of its tokens. It must take no count of them.
    pub fn only_first(self, tokens: impl Fn(&Sizes) -> usize + Send + 'static) -> Self {
        let grid = self.grid;
        Self { grid: Box::new(move |sizes| grid(&Sizes { tokens: tokens(sizes), ..*sizes })), ..self }
    }

    /// Leaves out the steps in which `value` has another number of rows.
    pub fn only_for(self, value: Value, rows: RangeInclusive<usize>) -> Self {
        self.only_if(move |sizes| rows.contains(&sizes.rows(value)))
    }

    pub fn runs_in(&self, sizes: &Sizes) -> bool {
        !(self.grid)(sizes).contains(&0)
    }

    /// The grid for a step, or `None` if there is nothing to do. The limits are the tighter of CUDA's and HIP's, which
    /// may drop a launch beyond them without a word.
    pub fn grid(&self, sizes: &Sizes) -> Result<Option<[u32; 2]>> {
        let [x, y] = (self.grid)(sizes);
        if x == 0 || y == 0 {
            return Ok(None);
        }
        if y > GRID_AXIS_LIMIT || x.saturating_mul(self.threads) > u32::MAX as usize {
            let Self { entry, threads, .. } = self;
            return Err(Error::Device(format!(
                "{entry} needs {x} by {y} blocks of {threads} threads, which is past the grid limits"
            )));
        }
        Ok(Some([x as u32, y as u32]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_grids_are_skipped_and_oversized_ones_refused() {
        let grid = |blocks: [usize; 2]| {
            Launch::new(Source::new(&[]), "k", 256, vec![], move |_| blocks).grid(&Sizes::default())
        };
        assert_eq!(grid([0, 4]).unwrap(), None);
        assert_eq!(grid([4, 0]).unwrap(), None);
        assert_eq!(grid([(1 << 24) - 1, 1]).unwrap(), Some([(1 << 24) - 1, 1]));
        assert_eq!(grid([1, 65_535]).unwrap(), Some([1, 65_535]));
        assert!(grid([1 << 24, 1]).is_err() && grid([1, 65_536]).is_err());
    }
}

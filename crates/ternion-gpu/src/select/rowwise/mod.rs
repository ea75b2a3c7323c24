//! Launches of `rowwise.cu`, for a run of small ops.

mod column;
mod writer;

use ternion_plan::{DType, RowClass, Rowwise, Sizes, Value};

use self::writer::{Means, Writer};
use super::{Selector, WARP};
use crate::launch::{Arg, GRID_AXIS_LIMIT, Launch, args, fields_of};
use crate::source::{Source, kernel_file};

/// As in `Values`.
const MOST_INPUTS: usize = 32;
const MOST_OUTPUTS: usize = 12;
/// Those that share one of a few rows. A single multiprocessor would take too long to load it.
const BLOCKS: usize = 8;
/// A value that is no wider has no say in the size of a block, and needs only one.
const NARROW: usize = 512;
/// The registers of a block for what it loads ahead of its arithmetic. A chain's block leaves it few more.
const HOISTED_REGISTERS: usize = 16 << 10;

impl Selector {
    /// `None` for a run that is better off in parts.
    pub(super) fn rowwise(&self, run: &Rowwise) -> Option<Launch> {
        let slots = run.convolutions().next().map(|it| it.state.slots);
        let (inputs, outputs) = (numbers(run), run.writes());
        if inputs.len() > MOST_INPUTS || outputs.len() > MOST_OUTPUTS || slots.is_some() && self.class != RowClass::One
        {
            return None;
        }
        let widths = Vec::from_iter(run.ops.iter().filter_map(Rowwise::takes).map(|out| out.width));
        let has_means = run.ops.iter().any(|op| Means::of(op).is_some());
        let may_share = self.class != RowClass::Many && (self.target.has_clusters() || !has_means);
        let blocks = if may_share && widths.iter().any(|&width| width > NARROW) { BLOCKS } else { 1 };
        let is_clustered = has_means && blocks > 1;
        let threads = threads(&widths, blocks);
        let hoisted = if self.class == RowClass::Many { 0 } else { (HOISTED_REGISTERS / threads).min(96) };
        let statements = Writer::new(run, threads, blocks, hoisted).write()?;
        let source = Source::new(&[kernel_file!("rowwise.cu")])
            .define("THREADS", threads)
            .define("BLOCKS", blocks)
            .define("CLUSTERED", u8::from(is_clustered))
            .define("NO_SLOT", format!("{}u", ternion_plan::NO_SLOT))
            .define("STATEMENTS", statements);

        let first = run.outputs[0];
        let at = |values: &[Value], index: usize| values.get(index).copied();
        let inputs = (0..MOST_INPUTS).flat_map(|index| args![inputs: at(&inputs, index)]);
        let outputs = (0..MOST_OUTPUTS).flat_map(|index| args![outputs: at(&outputs, index)]);
        let values = fields_of("values", inputs.chain(outputs).collect());
        let args = [values, args![slots, rows: Arg::RowsOf(first)]].concat();
        let grid = move |sizes: &Sizes| [sizes.rows(first).min(GRID_AXIS_LIMIT), blocks];
        let mut launch = Launch::new(source, "rowwise", threads, args, grid);
        launch.is_clustered = is_clustered;
        Some(launch)
    }
}

/// Its inputs, but for the slots of its states.
fn numbers(run: &Rowwise) -> Vec<Value> {
    run.inputs().into_iter().filter(|input| input.dtype == DType::F32).collect()
}

/// Those of each of a row's `blocks`. If together they divide every wide value, joins and sums of parts move nothing between threads.
fn threads(widths: &[usize], blocks: usize) -> usize {
    let (step, most): (usize, usize) = if blocks > 1 { (WARP, 512) } else { (2 * WARP, 768) };
    let wide = || widths.iter().filter(|&&width| width > NARROW);
    let divides =
        |threads: &usize| wide().next().is_some() && wide().all(|width| width.is_multiple_of(threads * blocks));
    let widest = widths.iter().max().unwrap_or(&1);
    let dividing = (most / 6..=most).rev().filter(|threads| threads.is_multiple_of(step)).find(divides);
    dividing.unwrap_or(widest.div_ceil(blocks).next_multiple_of(step).min(512))
}

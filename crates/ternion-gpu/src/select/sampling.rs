//! Launches for the ops that turn logits into tokens and scores.

use ternion_plan::{FROM_SAMPLED, LogProb, Mask, NO_TOKEN, Penalize, PenaltyRow, Value};

use super::{COUNTERS, Selector, WARP};
use crate::launch::{Arg, Argument, Launch, args};
use crate::source::{File, Source, kernel_file};

/// As in `sampling.cuh`.
pub const THREADS: usize = 1024;

impl Selector {
    pub(super) fn sample(&self, logits: Value, settings: Value, out: Value) -> Launch {
        /// A `Cell` of `rejection.cu`.
        const CELL_BYTES: usize = 16;
        // A warp surveys a cell, in runs of four logits to a lane, and a thread then holds what it found.
        let cell_width = logits.width.div_ceil(THREADS).next_multiple_of(4 * WARP);
        let cells = logits.width.div_ceil(cell_width);
        // Rows are split only while that leaves a multiprocessor for each block, and a counter for each row.
        let most_splits = cells.div_ceil(THREADS / WARP);
        let most_blocks = COUNTERS.min(self.target.multiprocessors);
        let operands = args![all_logits: logits, all_settings: settings, out];
        let rest = args![all_cells: Arg::Workspace(0), arrivals: Arg::Counters, vocabulary: logits.width, cell_width];
        let args = [operands, rest].concat();
        let source = source(&[kernel_file!("arrival.cuh"), kernel_file!("sampling.cuh"), kernel_file!("rejection.cu")]);
        let mut launch = Launch::new(source, "sample", THREADS, args, move |sizes| {
            let rows = sizes.rows(logits);
            [rows, (most_blocks / rows.max(1)).clamp(1, most_splits)]
        });
        launch.workspace_bytes = (self.capacity.rows(logits) * cells * CELL_BYTES) as u64;
        launch
    }
}

pub fn penalize(Penalize { logits, penalties, records, sampled }: Penalize) -> Launch {
    let source = with_penalties(source(&[kernel_file!("penalize.cu")]));
    let args = [args![all_logits: logits, penalties, records, sampled], shape(logits)].concat();
    Launch::per_row(source, "penalize", 512, logits, args)
}

pub fn with_penalties(source: Source) -> Source {
    source.after(kernel_file!("penalties.cuh")).define("NONE_PENDING", format!("{}u", PenaltyRow::NONE_PENDING))
}

pub fn mask(Mask { logits, choices, masks }: Mask) -> Launch {
    let source = Source::new(&[kernel_file!("mask.cu")]).define("NO_MASK", format!("{}u", Mask::NONE));
    Launch::per_element(
        source,
        "mask",
        logits,
        [args![logits, choices, masks], shape(logits), args![words: masks.width]].concat(),
    )
}

pub fn log_prob(LogProb { logits, queries, sampled, top_tokens, out }: LogProb) -> Launch {
    let source = source(&[kernel_file!("sampling.cuh"), kernel_file!("log_prob.cu")]);
    let source = source.define("FROM_SAMPLED", format!("{FROM_SAMPLED}u")).define("PLACES", top_tokens.width);
    let args = [args![all_logits: logits, queries, sampled, top_tokens, all_out: out], shape(logits)].concat();
    Launch::per_row(source, "log_prob", THREADS, logits, args)
}

pub fn argmax(x: Value, out: Value) -> Launch {
    over_rows("argmax", x, args![x, out])
}

pub fn filter(logits: Value, settings: Value, out: Value) -> Launch {
    over_rows("filter", logits, args![all_logits: logits, all_settings: settings, all_out: out])
}

pub fn add_gumbel(x: Value, settings: Value, out: Value) -> Launch {
    over_rows("add_gumbel", x, args![x, all_settings: settings, out])
}

fn over_rows(entry: &'static str, logits: Value, operands: Vec<Argument>) -> Launch {
    let source = source(&[kernel_file!("sampling.cuh"), kernel_file!("sampling.cu")]);
    Launch::per_row(source, entry, THREADS, logits, [operands, shape(logits)].concat())
}

fn shape(logits: Value) -> Vec<Argument> {
    args![rows: Arg::RowsOf(logits), vocabulary: logits.width]
}

pub fn source(files: &[File]) -> Source {
    Source::new(files).define("NO_TOKEN", format!("{NO_TOKEN}u"))
}

//! Launches for the convolution and the scans.

use ternion_plan::{Convolution, NO_SLOT, RowClass, Rule, Scan, ScanShape, Sizes, State};

use super::{Selector, WARP, is_mostly_decode};
use crate::launch::{Arg, GRID_AXIS_LIMIT, Launch, args};
use crate::source::{File, Source, kernel_file};

/// In a block of `convolution.cu`, and of the scans that hold their state in registers.
const THREADS: usize = 128;

impl Selector {
    pub(super) fn convolution(&self, it: &Convolution) -> Launch {
        // Only a sequence's first tile may reach back into its state.
        let tile = match self.class {
            RowClass::One => 1,
            RowClass::Few => RowClass::FEW,
            RowClass::Many => it.taps().max(16),
        };
        convolve(it, "convolution", tile, move |sizes| tiles(sizes, tile))
    }

    pub(super) fn scan(&self, scan: &Scan) -> Vec<Launch> {
        match self.class {
            RowClass::One | RowClass::Few => vec![step(scan)],
            RowClass::Many => {
                let tiled = self.tiled_scan(scan).map(|launch| launch.only_if(|sizes| !is_mostly_decode(sizes)));
                tiled.into_iter().chain([step(scan).only_if(is_mostly_decode)]).collect()
            }
        }
    }

    fn tiled_scan(&self, scan: &Scan) -> [Launch; 2] {
        /// `Terms` in `scan_tiled.cu`.
        const TERMS_BYTES: usize = 48;
        // Runs follow one another, so a small team pays: each of its sums takes fewer exchanges.
        let team = scan.shape.key_dim.div_ceil(16).next_power_of_two().clamp(8, WARP);
        let (heads, teams, source) =
            (scan.shape.heads, THREADS / team, team_source(scan, team, kernel_file!("scan_tiled.cu")));
        let args = scan_args(scan, Some(Arg::Workspace(0)));
        let mut terms = Launch::new(source.clone(), "scan_terms", THREADS, args.clone(), move |sizes| {
            [heads * tiles(sizes, teams), sizes.sequences.min(GRID_AXIS_LIMIT)]
        });
        terms.workspace_bytes = (self.capacity.tokens * heads * TERMS_BYTES) as u64;
        [terms, Launch::new(source, "scan_tiled", THREADS, args, over_rows(scan.shape, teams))]
    }
}

/// The tiles of tokens that the longest sequence could have, up to a number that fills any device.
fn tiles(sizes: &Sizes, tile: usize) -> usize {
    (sizes.tokens + 1 - sizes.sequences).div_ceil(tile).min(64)
}

pub fn plain_convolution(it: &Convolution) -> Launch {
    convolve(it, "convolution_plain", 1, |_| 1)
}

fn convolve(
    it: &Convolution,
    entry: &'static str,
    tile: usize,
    tiles: impl Fn(&Sizes) -> usize + Send + 'static,
) -> Launch {
    let Convolution { x, weights, bias, state, out } = *it;
    let source = source(state, &[kernel_file!("convolution.cu")]).define("CHANNELS", x.width).define("TAPS", it.taps());
    let args = args![state.store, state.spans, state.slots, x, weights, bias, out, Arg::Sequences];
    Launch::new(source.define("TILE_TOKENS", tile), entry, THREADS, args, move |sizes| {
        [x.width.div_ceil(THREADS) * tiles(sizes), sizes.sequences.min(GRID_AXIS_LIMIT)]
    })
}

pub fn plain_scan(scan: &Scan) -> Launch {
    let source = scan_source(scan, &[kernel_file!("scan_plain.cu")]);
    Launch::new(source, "scan_plain", WARP, scan_args(scan, None), over_rows(scan.shape, 1))
}

fn step(scan: &Scan) -> Launch {
    let quads = scan.shape.key_dim.div_ceil(4);
    let team = quads.next_power_of_two().min(WARP);
    // Four quads of the state to a lane.
    let rows = (4 / quads.div_ceil(team)).max(1);
    let source = team_source(scan, team, kernel_file!("scan_step.cu")).define("ROWS", rows);
    Launch::new(source, "scan_step", THREADS, scan_args(scan, None), over_rows(scan.shape, THREADS / team * rows))
}

/// A block for each sequence, and each `rows` rows of a head's state.
fn over_rows(shape: ScanShape, rows: usize) -> impl Fn(&Sizes) -> [usize; 2] {
    move |sizes| [shape.heads * shape.value_dim.div_ceil(rows), sizes.sequences.min(GRID_AXIS_LIMIT)]
}

/// The fields of `Scan` in `scan.cuh`, any `terms`, and the sequences.
fn scan_args(scan: &Scan, terms: Option<Arg>) -> Vec<Arg> {
    let Scan { x, steps, step_bias, rates, state, out, .. } = *scan;
    let (of_rule, [least, most]) = match scan.rule {
        Rule::Selective { skip, step_limits } => (skip, step_limits),
        Rule::GatedDelta { beta } => (beta, [0.0; 2]),
    };
    let fields = args![state.store, state.spans, state.slots, x, steps, step_bias, rates, of_rule, out, least, most];
    fields.into_iter().chain(terms).chain([Arg::Sequences]).collect()
}

fn team_source(scan: &Scan, team: usize, file: File) -> Source {
    scan_source(scan, &[kernel_file!("scan_team.cuh"), file]).define("TEAM", team).define("THREADS", THREADS)
}

fn scan_source(scan: &Scan, files: &[File]) -> Source {
    let (ScanShape { heads, key_heads, key_dim, value_dim, alternating }, [queries, keys, values]) =
        (scan.shape, scan.starts());
    source(scan.state, &[&[kernel_file!("scan.cuh")], files].concat())
        .define("DELTA", matches!(scan.rule, Rule::GatedDelta { .. }))
        .define("HEADS", heads)
        .define("KEY_HEADS", key_heads)
        .define("ALTERNATING", alternating)
        .define("KEY_DIM", key_dim)
        .define("VALUE_DIM", value_dim)
        .define("KEY_EPS", format!("{:e}f", Scan::KEY_EPS))
        .define("QUERIES_AT", queries)
        .define("KEYS_AT", keys)
        .define("VALUES_AT", values)
}

fn source(state: State, files: &[File]) -> Source {
    let source = Source::new(&[&[kernel_file!("state.cuh")], files].concat());
    source.define("NO_SLOT", format!("{NO_SLOT}u")).define("STATE_WIDTH", state.store.width)
}

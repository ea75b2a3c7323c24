//! Launches for the convolution and the scans.

use ternion_plan::{Convolution, NO_SLOT, RowClass, Rule, Scan, ScanShape, Sizes, State};

use super::{Selector, WARP, is_mostly_decode};
use crate::launch::{Arg, Argument, GRID_AXIS_LIMIT, Launch, args, fields_of};
use crate::source::{File, Source, kernel_file};

/// In a block of `convolution.cu`, and of the scans that hold their state in registers.
const THREADS: usize = 128;

/// Which of a step's sequences a launch takes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Among {
    All,
    /// The leading [`Sizes::singles`].
    Singles,
    /// Those after them.
    Rest,
}

impl Among {
    /// The blocks along the grid's second axis.
    fn count(self, sizes: &Sizes) -> usize {
        let sequences = match self {
            Self::All => sizes.sequences,
            Self::Singles => sizes.singles,
            Self::Rest => sizes.sequences - sizes.singles,
        };
        sequences.min(GRID_AXIS_LIMIT)
    }
}

impl Selector {
    pub(super) fn convolution(&self, it: &Convolution, has_silu: bool) -> Launch {
        // Only a sequence's first tile may reach back into its state.
        let tile = match self.class {
            RowClass::One => 1,
            RowClass::Few => RowClass::FEW,
            RowClass::Many => it.taps().max(16),
        };
        convolve(it, has_silu, "convolution", tile, move |sizes| tiles(sizes, tile))
    }

    pub(super) fn scan(&self, scan: &Scan) -> Vec<Launch> {
        match self.class {
            RowClass::One => vec![step(scan, Among::All)],
            // Here a draft's tokens follow one another. Elsewhere the registers are better spent on more blocks.
            RowClass::Few => vec![step_with(scan, Among::All, true)],
            RowClass::Many => {
                let long = self.chunked_scan(scan).unwrap_or_else(|| self.tiled_scan(scan));
                let long = long.into_iter().map(|launch| launch.only_if(|sizes| !is_mostly_decode(sizes)));
                long.chain([step(scan, Among::All).only_if(is_mostly_decode)]).collect()
            }
        }
    }

    /// `None` without tensor cores, or for a shape that the kernel cannot take.
    fn chunked_scan(&self, scan: &Scan) -> Option<Vec<Launch>> {
        /// These are as in `scan_chunks.cuh` and `scan_chunked.cu`.
        const CHUNK: usize = 32;
        const SCALARS_BYTES: usize = 16;
        const TEAM_ROWS: usize = 16;
        const TEAM_WARPS: usize = 4;
        let ScanShape { heads, key_heads, key_dim, value_dim, .. } = scan.shape;
        let is_aligned = key_dim % 8 == 0 && scan.out.width.is_multiple_of(4);

        // Two f16s stand for each number. Only the delta rule has a second square, and parts of `r` from every warp.
        let padded_dim = key_dim.next_multiple_of(64);
        let delta = usize::from(is_delta(scan));
        let [vector_bytes, square_row_bytes] = [padded_dim, CHUNK].map(|numbers| numbers * size_of::<[u16; 2]>());
        let stage_bytes = CHUNK * (2 * vector_bytes + (1 + delta) * square_row_bytes + SCALARS_BYTES);
        let parts_bytes = (TEAM_WARPS + TEAM_WARPS.pow(delta as u32)) * TEAM_ROWS * CHUNK * size_of::<f32>();
        let shared_bytes = |teams: usize| 2 * stage_bytes + teams * parts_bytes + 1024;
        let fits = |teams: usize| shared_bytes(teams) <= self.target.shared_bytes;
        if !(self.has_tensor_cores() && is_aligned && key_dim <= 256 && fits(1)) {
            return None;
        }
        // Teams share what their block fetches, which pays once there is one for every multiprocessor.
        let fills_device = heads * value_dim.div_ceil(TEAM_ROWS) > self.target.multiprocessors;
        let teams = if fills_device && value_dim > TEAM_ROWS && fits(2) { 2 } else { 1 };
        let square_rows = heads + (delta * heads).max(1);
        let terms_bytes = 2 * key_heads * vector_bytes + square_rows * square_row_bytes + heads * SCALARS_BYTES;
        let terms_bytes = terms_bytes.next_multiple_of(128);

        let files = [
            kernel_file!("tensor_core.cuh"),
            kernel_file!("halves.cuh"),
            kernel_file!("scan_chunks.cuh"),
            kernel_file!("scan_chunk_terms.cuh"),
            kernel_file!("scan_chunked.cu"),
        ];
        let source = scan_source(scan, &files).define("PADDED_DIM", padded_dim).define("TERMS_BYTES", terms_bytes);
        let source = source.define("TEAMS", teams);
        let args =
            scan_args(scan, args![all_terms: Arg::Workspace(0), singles: Arg::Singles, sequences: Arg::Sequences]);
        let chunk_blocks = key_heads * (heads / key_heads).div_ceil(THREADS / WARP);
        let mut terms = Launch::new(source.clone(), "scan_chunk_terms", THREADS, args.clone(), move |sizes| {
            [chunk_blocks * tiles(sizes, CHUNK), Among::Rest.count(sizes)]
        });
        terms.shared_bytes = 2 * CHUNK * vector_bytes + 1024;
        terms.workspace_bytes = (self.capacity.tokens * terms_bytes) as u64;
        let grid = over_rows(scan.shape, teams * TEAM_ROWS, Among::Rest);
        let mut walk = Launch::new(source, "scan_chunked", teams * TEAM_WARPS * WARP, args, grid);
        walk.shared_bytes = shared_bytes(teams);
        Some(vec![terms, walk, step(scan, Among::Singles)])
    }

    fn tiled_scan(&self, scan: &Scan) -> Vec<Launch> {
        /// `Terms` in `scan_tiled.cu`.
        const TERMS_BYTES: usize = 48;
        // Runs follow one another, so a small team pays: each of its sums takes fewer exchanges.
        let team = scan.shape.key_dim.div_ceil(16).next_power_of_two().clamp(8, WARP);
        let heads = scan.shape.heads;
        let teams = THREADS / team;
        let source = team_source(scan, team, kernel_file!("scan_tiled.cu"));
        let args = scan_args(scan, args![all_terms: Arg::Workspace(0), sequences: Arg::Sequences]);
        let mut terms = Launch::new(source.clone(), "scan_terms", THREADS, args.clone(), move |sizes| {
            [heads * tiles(sizes, teams), Among::All.count(sizes)]
        });
        terms.workspace_bytes = (self.capacity.tokens * heads * TERMS_BYTES) as u64;
        vec![terms, Launch::new(source, "scan_tiled", THREADS, args, over_rows(scan.shape, teams, Among::All))]
    }
}

/// The tiles of tokens that the longest sequence could have, up to a number that fills any device.
fn tiles(sizes: &Sizes, tile: usize) -> usize {
    (sizes.tokens + 1 - sizes.sequences).div_ceil(tile).min(64)
}

pub fn plain_convolution(it: &Convolution) -> Launch {
    convolve(it, false, "convolution_plain", 1, |_| 1)
}

fn convolve(
    it: &Convolution,
    has_silu: bool,
    entry: &'static str,
    tile: usize,
    tiles: impl Fn(&Sizes) -> usize + Send + 'static,
) -> Launch {
    let Convolution { x, weights, bias, state, out } = *it;
    let source = source(state, &[kernel_file!("convolution.cu")]).define("CHANNELS", x.width).define("TAPS", it.taps());
    let args = [state_args(state), args![x, weights, bias, out, sequences: Arg::Sequences]].concat();
    Launch::new(source.define("TILE_TOKENS", tile).define("HAS_SILU", has_silu), entry, THREADS, args, move |sizes| {
        [x.width.div_ceil(THREADS) * tiles(sizes), Among::All.count(sizes)]
    })
}

pub fn plain_scan(scan: &Scan) -> Launch {
    let source = scan_source(scan, &[kernel_file!("scan_plain.cu")]);
    Launch::new(
        source,
        "scan_plain",
        WARP,
        scan_args(scan, args![sequences: Arg::Sequences]),
        over_rows(scan.shape, 1, Among::All),
    )
}

fn step(scan: &Scan, among: Among) -> Launch {
    step_with(scan, among, false)
}

/// `among` must start with the first sequence.
fn step_with(scan: &Scan, among: Among, looks_ahead: bool) -> Launch {
    let quads = scan.shape.key_dim.div_ceil(4);
    let team = quads.next_power_of_two().min(WARP);
    // Four quads of the state to a lane.
    let rows = (4 / quads.div_ceil(team)).max(1);
    let source = team_source(scan, team, kernel_file!("scan_step.cu"))
        .define("ROWS", rows)
        .define("LOOKS_AHEAD", u8::from(looks_ahead));
    let args = scan_args(scan, args![sequences: if among == Among::Singles { Arg::Singles } else { Arg::Sequences }]);
    Launch::new(source, "scan_step", THREADS, args, over_rows(scan.shape, THREADS / team * rows, among))
}

/// A block for each sequence, and each `rows` rows of a head's state.
fn over_rows(shape: ScanShape, rows: usize, among: Among) -> impl Fn(&Sizes) -> [usize; 2] {
    move |sizes| [shape.heads * shape.value_dim.div_ceil(rows), among.count(sizes)]
}

/// The fields of `Scan` in `scan.cuh`, and then `rest`.
fn scan_args(scan: &Scan, rest: Vec<Argument>) -> Vec<Argument> {
    let Scan { x, steps, step_bias, rates, state, out, .. } = *scan;
    let (of_rule, [least_step, most_step]) = match scan.rule {
        Rule::Selective { skip, step_limits } => (skip, step_limits),
        Rule::GatedDelta { beta } => (beta, [0.0; 2]),
    };
    let fields = args![x, steps, step_bias, rates, of_rule, out, least_step, most_step];
    [fields_of("scan", [state_args(state), fields].concat()), rest].concat()
}

fn state_args(State { store, spans, slots }: State) -> Vec<Argument> {
    fields_of("state", args![store, spans, slots])
}

fn is_delta(scan: &Scan) -> bool {
    matches!(scan.rule, Rule::GatedDelta { .. })
}

fn team_source(scan: &Scan, team: usize, file: File) -> Source {
    scan_source(scan, &[kernel_file!("scan_team.cuh"), file]).define("TEAM", team).define("THREADS", THREADS)
}

fn scan_source(scan: &Scan, files: &[File]) -> Source {
    let (ScanShape { heads, key_heads, key_dim, value_dim, alternating }, [queries, keys, values]) =
        (scan.shape, scan.starts());
    source(scan.state, &[&[kernel_file!("scan.cuh")], files].concat())
        .define("DELTA", is_delta(scan))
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

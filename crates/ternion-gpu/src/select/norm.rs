//! Launches for the norms, their gradients, and the reductions that they rest on.

use ternion_plan::{ALIGNMENT, DType, Norm, NormInput, NormKind, NormVjp, Value};

use super::{Selector, WARP};
use crate::launch::{Arg, Argument, GRID_AXIS_LIMIT, Launch, args};
use crate::source::{File, Source, kernel_file};

/// The most workspace for the teams' sums of one parameter's gradient, unless one block needs more.
const MOST_PARTS_BYTES: usize = 32 << 20;

/// How `team.cuh` shares out rows of one width.
#[derive(Clone, Copy)]
struct Teams {
    width: usize,
    /// The threads of one.
    size: usize,
    /// The threads of a block.
    threads: usize,
}

impl Teams {
    fn new(width: usize) -> Self {
        let quads = width.div_ceil(4);
        // A warp reads neighbouring quads. Beyond one warp, a team grows only until its row fits in registers.
        let size = quads.min(WARP).max(quads.div_ceil(4)).next_power_of_two().min(512);
        Self { width, size, threads: if size <= WARP { 256 } else { size } }
    }

    fn blocks(self, rows: usize) -> usize {
        rows.div_ceil(self.threads / self.size)
    }

    fn source(self, file: File) -> Source {
        let source = Source::new(&[kernel_file!("team.cuh"), file]);
        source.define("COLS", self.width).define("TEAM", self.size).define("THREADS", self.threads)
    }
}

/// Rows of `F32` on the device.
struct Summed {
    start: Arg,
    rows: Arg,
    most_rows: usize,
    stride: usize,
}

impl Selector {
    pub(super) fn row_mean(&self, x: Value, out: Value) -> Launch {
        let source = Teams::new(x.width / out.width).source(kernel_file!("row_mean.cu"));
        self.over_heads(source, "row_mean", (x, out.width), args![x, out, tokens: Arg::RowsOf(x), heads: out.width])
    }

    pub(super) fn normalize(&self, input: NormInput, bias: Option<Value>, out: Value) -> Launch {
        let source = norm_source(kernel_file!("normalize.cu"), input, out).define("BIAS", dtype_of(bias));
        let args = [args![x: input.x, weights: input.weight, biases: bias, out], norm_args(input)].concat();
        self.over_heads(source, "normalize", (out, 1), args)
    }

    /// The grid follows the capacity and not the step, so that the teams' sums always fill the same rows.
    pub(super) fn norm_vjp(&self, NormVjp { input, grad, dx, dweight, dbias }: NormVjp) -> Vec<Launch> {
        let teams = Teams::new(dx.width);
        let stride = dx.width.next_multiple_of(4 * teams.size);
        let per_block = teams.threads / teams.size;
        let block_bytes = per_block * stride * size_of::<f32>();
        let filling = self.target.multiprocessors * 1024 / teams.threads;
        let blocks = teams.blocks(self.capacity.rows(dx)).min(filling).min(MOST_PARTS_BYTES / block_bytes).max(1);
        let parts_bytes = ((blocks * block_bytes) as u64).next_multiple_of(ALIGNMENT);
        let parts =
            [(dweight, 0), (dbias, parts_bytes)].map(|(out, offset)| out.map(|out| (out, Arg::Workspace(offset))));

        let source = norm_source(kernel_file!("norm_vjp.cu"), input, dx).define("GRADIENT", grad.dtype);
        let [weight_parts, bias_parts] = parts.map(|part| part.map_or(Arg::NULL, |(_, start)| start));
        let operands = args![x: input.x, weights: input.weight, grads: grad, dx, weight_parts, bias_parts];
        let args = [operands, norm_args(input)].concat();
        let rows = blocks * per_block;
        let sums = parts.into_iter().flatten().flat_map(|(out, start)| {
            self.sum_columns(Summed { start, rows: rows.into(), most_rows: rows, stride }, out, 2 * parts_bytes)
        });
        [Launch::new(source, "norm_vjp", teams.threads, args, move |_| [blocks, 1])].into_iter().chain(sums).collect()
    }

    pub(super) fn column_sum(&self, x: Value, out: Value) -> Vec<Launch> {
        let summed =
            Summed { start: x.into(), rows: Arg::RowsOf(x), most_rows: self.capacity.rows(x), stride: x.width };
        self.sum_columns(summed, out, 0).into()
    }

    /// In two rounds, between which the sums lie in the workspace from `offset` on.
    fn sum_columns(&self, x: Summed, out: Value, offset: u64) -> [Launch; 2] {
        const THREADS: usize = 256;
        let width = out.width;
        let columns = out.width.next_power_of_two().min(WARP);
        let tiles = width.div_ceil(columns).min(GRID_AXIS_LIMIT);
        let slices = (x.most_rows / (16 * THREADS / columns)).min(8 * self.target.multiprocessors / tiles).max(1);
        let round = |dtype: DType, args: Vec<Argument>, slices: usize| {
            let source = Source::new(&[kernel_file!("column_sum.cu")]).define("THREADS", THREADS);
            Launch::new(source.define("OUTPUT", dtype), "column_sum", THREADS, args, move |_| [tiles, slices])
        };
        let between = Arg::Workspace(offset);
        let mut first =
            round(DType::F32, args![x: x.start, out: between, rows: x.rows, width, stride: x.stride, columns], slices);
        first.workspace_bytes = offset + (slices * width * size_of::<f32>()) as u64;
        [first, round(out.dtype, args![x: between, out, rows: slices, width, stride: width, columns], 1)]
    }

    /// For a kernel that uses `FOR_EACH_TEAM_ROW` over `x`. A block that takes many rows loads the parameters once.
    fn over_heads(
        &self,
        source: Source,
        entry: &'static str,
        (x, heads): (Value, usize),
        args: Vec<Argument>,
    ) -> Launch {
        let teams = Teams::new(x.width / heads);
        let most = 32 * self.target.multiprocessors;
        Launch::new(source, entry, teams.threads, args, move |sizes| [teams.blocks(sizes.rows(x) * heads).min(most), 1])
    }
}

pub fn norm_add(x: Value, norm: Norm, residual: Value, scale: Option<Value>, out: Value) -> Launch {
    let args = args![x, weight: norm.weight, residual, scale, out, rows: Arg::RowsOf(x), width: x.width, eps: norm.eps];
    per_part("norm_add", x, x.width, args)
}

/// `added` is the other term, and where the sum goes.
pub fn rms_norm(x: Value, added: Option<(Value, Value)>, norm: Norm, out: Value) -> Launch {
    let (b, sum) = added.unzip();
    let width = norm.weight.width;
    let operands = args![a: x, b, weight: norm.weight, sum, out];
    let shape = args![tokens: Arg::RowsOf(x), heads: x.width / width, width, eps: norm.eps];
    per_part("rms_norm", x, width, [operands, shape].concat())
}

pub fn quantize(x: Value, codes: Value, steps: Value) -> Launch {
    per_part("quantize", x, x.width, args![x, codes, steps, rows: Arg::RowsOf(x), width: x.width])
}

/// A block for each part of `width` elements.
fn per_part(entry: &'static str, x: Value, width: usize, args: Vec<Argument>) -> Launch {
    let threads = width.next_multiple_of(WARP).min(512);
    let kept = width.div_ceil(threads).min(16);
    let source = Source::new(&[kernel_file!("norm.cu")]).define("INPUT", x.dtype).define("KEPT", kept);
    Launch::new(source, entry, threads, args, move |sizes| {
        [(sizes.rows(x) * (x.width / width)).min(GRID_AXIS_LIMIT), 1]
    })
}

fn norm_source(file: File, input: NormInput, out: Value) -> Source {
    let source = Teams::new(out.width).source(file);
    source.define("INPUT", input.x.dtype).define("WEIGHT", dtype_of(input.weight)).define("OUTPUT", out.dtype)
}

/// A kernel never reads an absent parameter, so that may have any type.
fn dtype_of(parameter: Option<Value>) -> DType {
    parameter.map_or(DType::F32, |parameter| parameter.dtype)
}

/// The last arguments of both kernels.
fn norm_args(input: NormInput) -> Vec<Argument> {
    let centred = match input.kind {
        NormKind::Layer => true,
        NormKind::Rms => false,
    };
    args![rows: Arg::RowsOf(input.x), centred, eps: input.eps]
}

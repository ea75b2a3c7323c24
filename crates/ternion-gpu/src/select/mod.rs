//! Which kernels run an op, and how. No source depends on a step's sizes, so a new prompt length compiles nothing.

mod affine_gemv;
mod attention;
mod experts;
mod gemm;
mod gemv;
mod norm;
mod product;
mod recurrent;
mod sampling;
mod split_attention;

use ternion_gpu_common::{joined_name, packing};
use ternion_plan::{
    Activation, FROM_SAMPLED, Factors, Layout, Linear, Norm, Op, Operator, RowClass, Rows, Sizes, Table, Value, Weight,
};

pub use self::split_attention::coarsened;
use crate::launch::{Arg, GRID_AXIS_LIMIT, Launch, args};
use crate::source::{Source, kernel_file};
use crate::target::{MatrixUnits, Target};

const WARP: usize = 32;
/// Work is split over blocks only while that gives at most this many, each group of which needs a counter.
pub const COUNTERS: usize = 1024;

/// What a choice depends on, besides the op.
#[derive(Clone, Copy)]
pub struct Selector {
    pub target: Target,
    /// The target's, unless they are to be avoided.
    pub matrix_units: Option<MatrixUnits>,
    pub class: RowClass,
    /// It sizes the workspace and the grids that fill it, and has no say in which kernels run.
    pub capacity: Sizes,
}

impl Selector {
    pub fn new(target: Target, class: RowClass, capacity: Sizes) -> Self {
        let capacity = Sizes { tokens: capacity.tokens.min(class.most()), ..capacity };
        Self { target, matrix_units: target.matrix_units(), class, capacity }
    }

    /// The ways to run `op`, best first. The later ones need less of the GPU and its compiler, and the last has no
    /// matrix instructions.
    pub fn choices(self, op: &Op) -> impl Iterator<Item = Vec<Launch>> {
        let units = std::iter::successors(Some(self.matrix_units), |units| units.map(MatrixUnits::plainer));
        units.filter_map(move |matrix_units| Self { matrix_units, ..self }.launches(op))
    }

    /// Whether kernels may use `tensor_core.cuh`.
    fn has_tensor_cores(&self) -> bool {
        matches!(self.matrix_units, Some(MatrixUnits::TensorCores | MatrixUnits::Warpgroups))
    }

    /// The launches that run `op`, or `None` to decline it.
    pub fn launches(&self, op: &Op) -> Option<Vec<Launch>> {
        if op.operands().are_too_wide() {
            return None;
        }
        let launch = match *op {
            Op::Linear(ref linear) => return self.linear(linear),
            Op::MatMul { x, weight, out } => return self.linear(&Linear::bare(x, weight, out)),
            Op::Attention { attention, incoming } => return self.attention(&attention, incoming),
            Op::PlainAttention(attention) => attention::plain(&attention),
            Op::Rotations { positions, frequencies, magnitude, out } => elementwise(
                "rotations",
                None,
                out,
                args![positions, frequencies, out, Arg::RowsOf(out), out.width, magnitude],
            ),
            Op::Rope { x, rotations, head_dim, out } => attention::rope(x, rotations, head_dim, out),
            Op::Append { x, store, head_dim, batch } => attention::append(x, store, head_dim, batch),
            Op::RopeAppend { q, incoming, cache, batch, out } => attention::rope_append(q, incoming, cache, batch, out),
            Op::Embed { table, tokens, sampled, out } => {
                let source = with_weights(table, Source::new(&[kernel_file!("embed.cu")]));
                let row_bytes = packing::row_bytes(table.layout, table.cols);
                let shape = args![Arg::RowsOf(out), out.width, table.rows, row_bytes, table.multiplier()];
                let args = [args![Arg::Weight(table), tokens, sampled, out], shape].concat();
                Launch::per_element(source.define("FROM_SAMPLED", format!("{FROM_SAMPLED}u")), "embed", out, args)
            }
            Op::Gather { x, indices, out } => {
                elementwise("gather", None, out, args![x, indices, out, Arg::RowsOf(out), out.width])
            }
            Op::Binary { operator, a, b, out } => {
                let strides = [if b.rows == Rows::One { 0 } else { b.width }, usize::from(b.width > 1)];
                // As `elementwise.cu` numbers them.
                let operator = match operator {
                    Operator::Add => 0,
                    Operator::Sub => 1,
                    Operator::Mul => 2,
                };
                let args = args![a, b, out, Arg::RowsOf(out), out.width, strides[0], strides[1], operator];
                elementwise("binary", None, out, args)
            }
            Op::Activate { activation, x, out } => gate(activation, x, None, out),
            Op::Gate { activation, gate: x, up, out } => gate(activation, x, Some(up), out),
            Op::Cast { x, out } => {
                let source =
                    Source::new(&[kernel_file!("cast.cu")]).define("INPUT", x.dtype).define("OUTPUT", out.dtype);
                Launch::per_element(source, "cast", out, args![x, out, Arg::RowsOf(out), out.width])
            }
            Op::InverseRoot { x, eps, out } => {
                elementwise("inverse_root", None, out, args![x, out, Arg::RowsOf(out), out.width, eps])
            }
            Op::IndexedMatMul { x, weight, chosen, out } => return self.indexed_matmul(x, weight, chosen, out),
            Op::Moe(ref moe) => return self.moe(moe),
            Op::Route(routing) => experts::route(routing),
            Op::WeightedSum { x, shares, out } => experts::weighted_sum(x, shares, Default::default(), out),
            Op::PlainConvolution(ref it) => recurrent::plain_convolution(it),
            Op::Convolution(ref it) => self.convolution(it),
            Op::PlainScan(ref scan) => recurrent::plain_scan(scan),
            Op::Scan(ref scan) => return Some(self.scan(scan)),
            Op::RowMean { x, out } => self.row_mean(x, out),
            Op::ColumnSum { x, out } => return Some(self.column_sum(x, out)),
            Op::Normalize { input, bias, out } => self.normalize(input, bias, out),
            Op::NormVjp(vjp) => return Some(self.norm_vjp(vjp)),
            Op::RmsNorm { x, norm, out } => rms_norm(x, None, norm, out),
            Op::AddRmsNorm { a, b, norm, sum, out } => rms_norm(a, Some((b, sum)), norm, out),
            Op::Quantize { x, codes, steps } => {
                rowwise("quantize", x, x.width, args![x, codes, steps, Arg::RowsOf(x), x.width])
            }
            Op::Penalize(it) => sampling::penalize(it),
            Op::Mask(it) => sampling::mask(it),
            Op::ArgMax { x, out } => sampling::argmax(x, out),
            Op::Sample { logits, settings, out } => self.sample(logits, settings, out),
            Op::ScreenedHead(_) => return None,
            Op::Filter { logits, settings, out } => sampling::basic("filter", logits, settings, out),
            Op::AddGumbel { x, settings, out } => sampling::basic("add_gumbel", x, settings, out),
            Op::LogProb(it) => sampling::log_prob(it),
        };
        Some(vec![launch])
    }
}

/// What `plan` calls the kernels of one op.
pub fn kernel_name(launches: &[Launch]) -> String {
    joined_name(launches.iter().map(|launch| launch.entry))
}

/// That of `driver::Copier`.
pub fn copy_source() -> Source {
    Source::new(&[kernel_file!("copy.cu")])
}

/// Reads `bytes` at `pointer`, and may overwrite the first word.
pub fn read_all(target: Target, pointer: u64, bytes: u64) -> Launch {
    let args = vec![Arg::Wide(pointer), Arg::Wide(pointer), Arg::Wide(bytes / 16)];
    Launch::new(Source::new(&[kernel_file!("bandwidth.cu")]), "read_all", 512, args, move |_| {
        [16 * target.multiprocessors, 1]
    })
}

/// A kernel's tile of tokens belongs to one sequence, so such a step would leave the tiles nearly empty.
fn is_mostly_decode(sizes: &Sizes) -> bool {
    sizes.tokens < 2 * sizes.sequences
}

/// Tells a kernel how `weight` is stored.
fn with_weights(weight: Weight, source: Source) -> Source {
    match weight.layout {
        Layout::Dense(_) | Layout::Ternary(_) => source.define("WEIGHT", weight.layout).define("AFFINE", 0),
        Layout::Affine(affine) => {
            let factors = match affine.factors() {
                None => "NoFactors",
                Some(Factors::Bytes) => "Bytes",
                Some(Factors::Signed) => "Signed",
                Some(Factors::Nibbles) => "Nibbles",
            };
            let table: [u32; 4] = bytemuck::cast(affine.table().map_or([0; 16], Table::entries));
            source
                .after(kernel_file!("affine.cuh"))
                .define("WEIGHT", "affine")
                .define("AFFINE", 1)
                .define("CODE_BITS", affine.bits)
                .define("SCALING_COLS", packing::scaling(affine).0)
                .define("SCALE", affine.scales)
                .define("FACTORS", factors)
                .define("TABLE", table.map(|word| format!("{word:#x}")).join(", "))
                .define("CODE_BYTES", packing::code_bytes(affine, weight.cols))
        }
    }
}

/// The enumerator in `prelude.cuh`. A kernel that applies none takes any.
fn activation_name(activation: Option<Activation>) -> &'static str {
    match activation {
        Some(Activation::Silu) | None => "Silu",
        Some(Activation::Relu2) => "Relu2",
        Some(Activation::Sigmoid) => "Sigmoid",
    }
}

fn elementwise(entry: &'static str, activation: Option<Activation>, out: Value, args: Vec<Arg>) -> Launch {
    let source = Source::new(&[kernel_file!("elementwise.cu")]).define("ACTIVATION", activation_name(activation));
    Launch::per_element(source, entry, out, args)
}

fn gate(activation: Activation, x: Value, up: Option<Value>, out: Value) -> Launch {
    elementwise("activation", Some(activation), out, args![x, up, out, Arg::RowsOf(out), out.width])
}

/// A block for each part of `width` elements.
fn rowwise(entry: &'static str, x: Value, width: usize, args: Vec<Arg>) -> Launch {
    let source = Source::new(&[kernel_file!("norm.cu")]).define("INPUT", x.dtype);
    Launch::new(source, entry, width.next_multiple_of(WARP).min(512), args, move |sizes| {
        [(sizes.rows(x) * (x.width / width)).min(GRID_AXIS_LIMIT), 1]
    })
}

/// `added` is the other term, and where the sum goes.
fn rms_norm(x: Value, added: Option<(Value, Value)>, norm: Norm, out: Value) -> Launch {
    let ((b, sum), width) = (added.unzip(), norm.weight.width);
    rowwise("rms_norm", x, width, args![x, b, norm.weight, sum, out, Arg::RowsOf(x), x.width / width, width, norm.eps])
}

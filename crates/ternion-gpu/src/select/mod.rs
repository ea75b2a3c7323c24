//! Which kernels run an op, and how. No source depends on a step's sizes, so a new prompt length compiles nothing.

mod affine_gemv;
mod attention;
mod basis;
mod chain;
mod elementwise;
mod experts;
mod extras;
mod float_gemm;
mod gemm;
mod gemv;
mod latent;
mod link;
mod matrix_core;
mod norm;
mod product;
mod recurrent;
mod rowwise;
mod sampling;
mod schedule;
mod screen;
mod selection;
mod split_attention;
mod tiling;

use ternion_gpu_common::{joined_name, packing};
use ternion_plan::{
    Activation, Affine, BasicOp, Factors, Form, FusedOp, Layout, Linear, Op, RowClass, Sizes, Table, Weight,
};

pub use self::chain::chains;
pub use self::link::Link;
pub use self::screen::Screen;
pub use self::split_attention::coarsened;
use crate::launch::{Arg, Launch, args};
use crate::source::{Source, kernel_file};
use crate::target::{MatrixUnits, Target};

const WARP: usize = 32;
/// Work is shared only among so many groups of blocks or of warps, each of which needs a counter.
pub const COUNTERS: usize = 4096;

/// What a choice depends on, besides the op.
#[derive(Clone, Copy)]
pub struct Selector {
    pub target: Target,
    /// The target's, unless they are to be avoided.
    pub matrix_units: Option<MatrixUnits>,
    pub class: RowClass,
    /// It sizes the workspace and the grids that fill it, and has no say in which kernels run.
    pub capacity: Sizes,
    /// Whether a block should leave room for one of a chain on its multiprocessor. It has no say in the workspace.
    pub beside_chains: bool,
}

impl Selector {
    pub fn new(target: Target, class: RowClass, capacity: Sizes) -> Self {
        let capacity = Sizes { tokens: capacity.tokens.min(class.most()), ..capacity };
        Self { target, matrix_units: target.matrix_units(), class, capacity, beside_chains: true }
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
        let launches = match op {
            Op::Basic(op) => self.basic(op),
            Op::Fused(op) => self.fused(op),
        }?;
        let meets_chains = self.beside_chains && self.class != RowClass::Many && self.target.has_dependent_launch();
        // Products and attention need L1 for their many loads in flight.
        let is_small = op.operands().weights.is_empty()
            && !matches!(op, Op::Fused(FusedOp::Attention { .. } | FusedOp::LatentAttention(_)));
        Some(if meets_chains && is_small { launches.into_iter().map(Launch::leaving_room).collect() } else { launches })
    }

    fn basic(&self, op: &BasicOp) -> Option<Vec<Launch>> {
        let launch = match *op {
            BasicOp::MatMul { x, weight, out } => return self.linear(&Linear::bare(x, weight, out)),
            BasicOp::IndexedMatMul { x, weight, chosen, out } => return self.indexed_matmul(x, weight, chosen, out),
            BasicOp::ColumnSum { x, out } => return Some(self.column_sum(x, out)),
            BasicOp::Embed { table, tokens, sampled, out } => elementwise::embed(table, tokens, sampled, out),
            BasicOp::Gather { x, indices, out } => elementwise::gather(x, indices, out),
            BasicOp::Slice { x, heads, start, out } => elementwise::slice(x, heads, start, out),
            BasicOp::Join { a, b, heads, out } => elementwise::join(a, b, heads, out),
            BasicOp::ChangeBasis { x, change, out } => basis::change_basis(x, change, out),
            BasicOp::Replace { x, flags, replacements, out } => elementwise::replace(x, flags, replacements, out),
            BasicOp::Pool { pooling, x, spans, skipped, out } => elementwise::pool(pooling, x, [spans, skipped], out),
            BasicOp::Binary { operator, a, b, out } => elementwise::binary(operator, a, b, out),
            BasicOp::Activate { activation, x, out } => elementwise::activate(activation, x, None, out),
            BasicOp::Iota { out, .. } => elementwise::iota(out),
            BasicOp::Cast { x, out } => elementwise::cast(x, out),
            BasicOp::InverseRoot { x, eps, out } => elementwise::inverse_root(x, eps, out),
            BasicOp::PositionScales { positions, growth, period, is_smooth, out } => {
                elementwise::position_scales(positions, growth, period, is_smooth, out)
            }
            BasicOp::Rotations { positions, frequencies, magnitude, out } => {
                elementwise::rotations(positions, frequencies, magnitude, out)
            }
            BasicOp::Rope { x, rotations, head_dim, out } => attention::rope(x, rotations, head_dim, out),
            BasicOp::Append { x, store, batch } => attention::append(x, store, batch),
            BasicOp::Select(ref select) => self.select(select),
            BasicOp::PlainAttention(ref attention) => attention::plain(attention),
            BasicOp::AddExpertBias { x, biases, chosen, out } => experts::add_bias(x, biases, chosen, out),
            BasicOp::KeepGroups { x, groups, out } => experts::keep_groups(x, groups, out),
            BasicOp::Route(routing) => experts::route(routing),
            BasicOp::WeightedSum { x, shares, parts, out } => elementwise::weighted_sums(x, shares, parts, out),
            BasicOp::PlainConvolution(ref it) => recurrent::plain_convolution(it),
            BasicOp::PlainScan(ref scan) => recurrent::plain_scan(scan),
            BasicOp::RowMean { x, out } => self.row_mean(x, out),
            BasicOp::Softmax { x, heads, out } => elementwise::softmax(x, heads, out),
            BasicOp::RmsNorm { x, norm, out } => norm::rms_norm(x, None, norm, out),
            BasicOp::Quantize { x, codes, steps } => norm::quantize(x, codes, steps),
            BasicOp::Penalize(it) => sampling::penalize(it),
            BasicOp::Mask(it) => sampling::mask(it),
            BasicOp::ArgMax { x, out } => sampling::argmax(x, out),
            BasicOp::Filter { logits, settings, out } => sampling::filter(logits, settings, out),
            BasicOp::AddGumbel { x, settings, out } => sampling::add_gumbel(x, settings, out),
            BasicOp::LogProb(it) => sampling::log_prob(it),
        };
        Some(vec![launch])
    }

    fn fused(&self, op: &FusedOp) -> Option<Vec<Launch>> {
        let launch = match *op {
            FusedOp::Linear(ref linear) => return self.linear(linear),
            FusedOp::Attention { ref attention, incoming } => return self.attention(attention, incoming),
            FusedOp::LatentAttention(ref attention) => return self.latent_attention(attention),
            FusedOp::LatentAppend(append) => latent::append(append),
            FusedOp::Rowwise(ref run) => self.rowwise(run)?,
            FusedOp::Moe(ref moe) => return self.moe(moe),
            FusedOp::Scan(ref scan) => return Some(self.scan(scan)),
            FusedOp::NormVjp(vjp) => return Some(self.norm_vjp(vjp)),
            FusedOp::RopeAppend { q, incoming, cache, batch, out } => {
                attention::rope_append(q, incoming, cache, batch, out)
            }
            FusedOp::Gate { activation, gate, up, out } => elementwise::activate(activation, gate, Some(up), out),
            FusedOp::Convolution { ref convolution, has_silu } => self.convolution(convolution, has_silu),
            FusedOp::NormAdd { x, norm, residual, scale, out } => norm::norm_add(x, norm, residual, scale, out),
            FusedOp::Normalize { input, bias, out } => self.normalize(input, bias, out),
            FusedOp::AddRmsNorm { a, b, norm, sum, out } => norm::rms_norm(a, Some((b, sum)), norm, out),
            FusedOp::Sample { logits, settings, out } => self.sample(logits, settings, out),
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
    let args = args![memory: Arg::Pointer(pointer), sink: Arg::Pointer(pointer), count: Arg::Wide(bytes / 16)];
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
    let source = source
        .define("AFFINE", u8::from(matches!(weight.layout, Layout::Affine(_))))
        .define("FP8", u8::from(matches!(weight.layout, Layout::Fp8(_))));
    match weight.layout {
        Layout::Dense(_) | Layout::Ternary(_) => source.define("WEIGHT", weight.layout),
        Layout::Fp8(fp8) => source
            .after(kernel_file!("fp8.cuh"))
            .define("WEIGHT", "e4m3")
            .define("BLOCKED", u8::from(fp8.blocked))
            .define("CODE_BYTES", packing::padded(weight.cols)),
        Layout::Affine(affine) => {
            with_affine(affine, source).define("CODE_BYTES", packing::code_bytes(affine, weight.cols))
        }
    }
}

fn with_affine(affine: Affine, source: Source) -> Source {
    let factors = match affine.form {
        Form::Plain | Form::Iq4Nl | Form::Lattice(_) => "NoFactors",
        Form::ZeroPoint => "ZeroPoint",
        Form::Trits => "AboutOne",
        Form::Iq4Xs => "SignedByUnit",
        Form::Centred | Form::Mxfp4 => "TwoScales",
        Form::Nested(Factors::Bytes) => "Bytes",
        Form::Nested(Factors::Signed) => "Signed",
        Form::Nested(Factors::Nibbles) => "Nibbles",
        Form::Nvfp4 => "Floats",
    };
    let listed = |words: &[u32]| Vec::from_iter(words.iter().map(|word| format!("{word:#x}"))).join(", ");
    let table: [u32; 4] = bytemuck::cast(affine.table().map_or([0; 16], Table::entries));
    let (scaling_cols, scaling_bytes) = packing::scaling(affine);
    let source = source
        .after(kernel_file!("affine.cuh"))
        .define("WEIGHT", "affine")
        .define("CODE_BITS", affine.bits)
        .define("SCALING_COLS", scaling_cols)
        .define("SCALING_WORDS", format!("{}u", scaling_bytes / 4))
        .define("SCALE", affine.scales)
        .define("FACTORS", factors)
        .define("UNIT_GROUPS", format!("{}u", affine.unit_groups()))
        .define("TABLE", listed(&table));
    let Form::Lattice(lattice) = affine.form else { return source.define("LATTICE", 0) };
    source
        .after(kernel_file!("lattice.cuh"))
        .define("LATTICE", 1)
        .define("INDEX_BITS", lattice.high_bits())
        .define("SECOND_FACTOR_PLACE", lattice.factor_place(1))
        .define("SIGNS_PLACE", lattice.signs_place())
        .define("LATTICE_STEP", lattice.step())
        .define("POINTS", listed(&packing::lattice_words(lattice)))
}

/// Its enumerator in `prelude.cuh`.
fn activation_name(activation: Activation) -> &'static str {
    match activation {
        Activation::Silu => "Silu",
        Activation::Relu2 => "Relu2",
        Activation::Sigmoid => "Sigmoid",
        Activation::Gelu => "Gelu",
        Activation::GeluTanh => "GeluTanh",
        Activation::Tanh => "Tanh",
        Activation::ClampedSwish { .. } => "ClampedSwish",
        Activation::Clamped { .. } => "Clamped",
        Activation::CappedSwish { .. } => "CappedSwish",
        Activation::Capped { .. } => "Capped",
    }
}

/// Defines it, and its constants. A kernel that applies none takes any.
fn with_activation(source: Source, activation: Option<Activation>) -> Source {
    let source = source.define("ACTIVATION", activation_name(activation.unwrap_or(Activation::Silu)));
    let Some(constants) = activation.and_then(Activation::constants) else { return source };
    let [limit, slope, of_up] = constants.map(|constant| format!("{constant:e}f"));
    source.define("LIMIT", limit).define("SLOPE", slope).define("OF_UP", of_up)
}

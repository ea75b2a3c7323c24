//! Which shaders run an op, and how. No variant depends on a step's sizes, so a new prompt length compiles nothing.

mod attention;
mod basis;
mod elementwise;
mod experts;
mod gemv;
mod input;
mod layout;
mod norm;
mod product;
mod recurrent;
mod sampling;
mod share;

use ternion_gpu_common::joined_name;
use ternion_plan::{Activation, BasicOp, FusedOp, Linear, Op, RowClass, Value};

use self::product::Route;
use crate::features::{Features, THREADS};
use crate::launch::Launch;
use crate::shader::View;

/// What a choice depends on, besides the op.
#[derive(Clone, Copy)]
pub struct Selector {
    features: Features,
    class: RowClass,
}

impl Selector {
    /// The ways to run `op`, best first, each with the name that `plan` gives it. The later ones need less of the
    /// device, and are there for a driver that fails the self-check.
    pub fn choices(features: Features, class: RowClass, op: &Op) -> impl Iterator<Item = (Vec<Launch>, String)> {
        let tiers = [(features, ""), (Features { matrix_side: None, ..features }, ""), (features.plain(), "_plain")];
        tiers.into_iter().filter_map(move |(features, suffix)| {
            let launches = Self { features, class }.launches(op)?;
            let names = Vec::from_iter(launches.iter().map(|launch| format!("{}{suffix}", launch.name)));
            Some((launches, joined_name(names.iter().map(String::as_str))))
        })
    }

    fn launch(self, file: &'static str, over: Value) -> Launch {
        Launch::new(file, self.features, over)
    }

    /// For a shader that every layer runs. In decode it lasts a few microseconds, of which fetching its code and dividing by its
    /// shapes would be a good part. So there its shapes are compiled in.
    fn hot_launch(self, file: &'static str, over: Value) -> Launch {
        let launch = self.launch(file, over);
        if self.class == RowClass::Many { launch } else { launch.fixing_words() }
    }

    /// `None` declines the op.
    fn launches(self, op: &Op) -> Option<Vec<Launch>> {
        if op.operands().are_too_wide() || op.is_by_request() {
            return None;
        }
        match op {
            Op::Basic(op) => self.basic(op),
            Op::Fused(op) => self.fused(op),
        }
    }

    fn basic(self, op: &BasicOp) -> Option<Vec<Launch>> {
        let launch = match *op {
            BasicOp::MatMul { x, weight, out } => return self.product(&Linear::bare(x, weight, out), Route::None),
            BasicOp::IndexedMatMul { x, weight, chosen, out } => {
                return self.routed(&[&Linear::bare(x, weight, out)], chosen);
            }
            BasicOp::AddExpertBias { x, biases, chosen, out } => self.add_expert_bias(x, biases, chosen, out),
            BasicOp::KeepGroups { x, groups, out } => self.keep_groups(x, groups, out),
            BasicOp::Route(routing) => self.route(routing),
            BasicOp::WeightedSum { x, shares, parts, out } => {
                self.weighted_sum(x, shares, parts, out).summing(shares, None, None)
            }
            BasicOp::Embed { table, tokens, sampled, out } => return self.embed(table, tokens, sampled, out),
            BasicOp::Gather { x, indices, out } => {
                self.elementwise("gather", out).whole("x", x).value("indices", indices)
            }
            BasicOp::Slice { x, heads, start, out } => self.slice(x, heads, start, out),
            BasicOp::Join { a, b, heads, out } => self.join(a, b, heads, out),
            BasicOp::ChangeBasis { x, change, out } => self.change_basis(x, change, out),
            BasicOp::Replace { x, flags, replacements, out } => self.replace(x, flags, replacements, out),
            BasicOp::Pool { pooling, x, spans, skipped, out } => self.pool(pooling, x, [spans, skipped], out),
            BasicOp::Binary { operator, a, b, out } => self.binary(operator, a, b, out),
            BasicOp::Activate { activation, x, out } => self.activate(activation, x, None, out),
            BasicOp::Iota { out, .. } => self.elementwise("iota", out),
            BasicOp::Cast { x, out } => self.elementwise("cast", out).value("x", x),
            BasicOp::InverseRoot { x, eps, out } => {
                self.elementwise("inverse_root", out).value("x", x).float("eps", eps)
            }
            BasicOp::PositionScales { positions, growth, period, is_smooth, out } => self
                .elementwise("position_scales", out)
                .value("positions", positions)
                .set("is_smooth", is_smooth)
                .float("growth", growth)
                .word("period", period),
            BasicOp::Rotations { positions, frequencies, magnitude, out } => {
                self.rotations(positions, frequencies, magnitude, out)
            }
            BasicOp::Rope { x, rotations, head_dim, out } => self.rope(x, rotations, head_dim, out),
            BasicOp::Append { x, store, batch } => self.append(x, store, batch),
            BasicOp::Select(ref select) => self.select(select),
            BasicOp::PlainAttention(ref attention) => self.plain_attention(attention),
            BasicOp::PlainConvolution(ref it) => self.convolution(it, false),
            BasicOp::PlainScan(ref scan) => self.scan(scan),
            BasicOp::RowMean { x, out } => self.row_mean(x, out),
            BasicOp::Softmax { x, heads, out } => {
                self.elementwise("softmax", out).value("x", x).word("head_dim", x.width / heads)
            }
            BasicOp::ColumnSum { x, out } => return Some(self.column_sum(x, out)),
            BasicOp::RmsNorm { x, norm, out } => self.rms_norm(x, None, norm, out),
            BasicOp::Quantize { x, codes, steps } => self.quantize(x, codes, steps),
            BasicOp::Penalize(it) => self.penalize(it),
            BasicOp::Mask(it) => self.mask(it),
            BasicOp::ArgMax { x, out } => self.argmax(x, out),
            BasicOp::Filter { logits, settings, out } => self.sample(logits, settings, out, false).named("filter"),
            BasicOp::AddGumbel { x, settings, out } => self.add_gumbel(x, settings, out),
            BasicOp::LogProb(it) => self.log_prob(it),
        };
        Some(vec![launch])
    }

    fn fused(self, op: &FusedOp) -> Option<Vec<Launch>> {
        let launch = match *op {
            FusedOp::Linear(ref linear) => return self.product(linear, Route::None),
            FusedOp::Moe(ref moe) => return self.moe(moe),
            FusedOp::Gate { activation, gate, up, out } => self.activate(activation, gate, Some(up), out),
            FusedOp::RopeAppend { q, incoming, cache, batch, out } => self.rope_append(q, incoming, cache, batch, out),
            FusedOp::LatentAppend(_) | FusedOp::LatentAttention(_) | FusedOp::Rowwise(_) => return None,
            FusedOp::Attention { ref attention, incoming } => return self.attention(attention, incoming),
            FusedOp::Convolution { ref convolution, has_silu } => self.convolution(convolution, has_silu),
            FusedOp::NormAdd { x, norm, residual, scale, out } => self.norm_add(x, norm, residual, scale, out),
            FusedOp::AddRmsNorm { a, b, norm, sum, out } => self.rms_norm(a, Some((b, sum)), norm, out),
            FusedOp::Normalize { input, bias, out } => self.normalize(input, bias, out),
            FusedOp::NormVjp(vjp) => return Some(self.norm_vjp(vjp)),
            FusedOp::Sample { logits, settings, out } => self.sample(logits, settings, out, true),
            FusedOp::Scan(ref scan) => self.scan(scan),
        };
        Some(vec![launch])
    }
}

/// Reads all of `value`, and may overwrite its start.
pub fn read_all(features: Features, value: Value) -> Launch {
    const TURNS: usize = 8;
    let count = value.row_bytes() / 16;
    Launch::new("read_all", features, value)
        .viewed("vectors", View::Array("vec4u"), value)
        .set("TURNS", TURNS)
        .word("count", count)
        .groups(move |_| count.div_ceil(TURNS * THREADS))
}

impl Launch {
    /// Names the functions in `numbers.wgsl` for `activation` and for the other input of a gate, and their constants.
    fn activating(self, activation: Activation) -> Self {
        let launch = self.set("activation", function(activation)).set("of_up", activation.of_up().map_or("", function));
        let Some([limit, slope, of_up]) = activation.constants() else { return launch };
        launch.set("LIMIT_BITS", limit.to_bits()).set("SLOPE_BITS", slope.to_bits()).set("OF_UP_BITS", of_up.to_bits())
    }
}

fn function(activation: Activation) -> &'static str {
    match activation {
        Activation::Silu => "silu",
        Activation::Relu2 => "relu2",
        Activation::Sigmoid => "sigmoid",
        Activation::Gelu => "gelu",
        Activation::GeluTanh => "gelu_tanh",
        Activation::Tanh => "exact_tanh",
        Activation::ClampedSwish { .. } => "clamped_swish",
        Activation::Clamped { .. } => "clamped_up",
        Activation::CappedSwish { .. } => "capped_swish",
        Activation::Capped { .. } => "capped_up",
    }
}

//! Which shaders run an op, and how. No variant depends on a step's sizes, so a new prompt length compiles nothing.

mod attention;
mod elementwise;
mod experts;
mod input;
mod layout;
mod norm;
mod product;
mod recurrent;
mod sampling;
mod share;

use ternion_gpu_common::joined_name;
use ternion_plan::{Activation, Linear, Op, RowClass, Value};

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

    /// `None` declines the op.
    fn launches(self, op: &Op) -> Option<Vec<Launch>> {
        if op.operands().are_too_wide() {
            return None;
        }
        let launch = match *op {
            Op::Linear(ref linear) => return self.product(linear, Route::None),
            Op::MatMul { x, weight, out } => return self.product(&Linear::bare(x, weight, out), Route::None),
            Op::IndexedMatMul { x, weight, chosen, out } => {
                return self.product(&Linear::bare(x, weight, out), Route::Indexed(chosen));
            }
            Op::Moe(ref moe) => return self.moe(moe),
            Op::Route(routing) => self.route(routing),
            Op::WeightedSum { x, shares, out } => self.weighted_sum(x, shares, None, None, out),
            Op::Embed { table, tokens, sampled, out } => return self.embed(table, tokens, sampled, out),
            Op::Gather { x, indices, out } => self.elementwise("gather", out).whole("x", x).value("indices", indices),
            Op::Binary { operator, a, b, out } => self.binary(operator, a, b, out),
            Op::Activate { activation, x, out } => self.activate(activation, x, None, out),
            Op::Gate { activation, gate, up, out } => self.activate(activation, gate, Some(up), out),
            Op::Cast { x, out } => self.elementwise("cast", out).value("x", x),
            Op::InverseRoot { x, eps, out } => self.elementwise("inverse_root", out).value("x", x).float("eps", eps),
            Op::Rotations { positions, frequencies, magnitude, out } => {
                self.rotations(positions, frequencies, magnitude, out)
            }
            Op::Rope { x, rotations, head_dim, out } => self.rope(x, rotations, head_dim, out),
            Op::Append { x, store, head_dim, batch } => self.append(x, store, head_dim, batch),
            Op::RopeAppend { q, incoming, cache, batch, out } => self.rope_append(q, incoming, cache, batch, out),
            Op::PlainAttention(ref attention) => self.plain_attention(attention),
            Op::Attention { ref attention, incoming } => return self.attention(attention, incoming),
            Op::PlainConvolution(ref it) => self.convolution(it, false),
            Op::Convolution(ref it) => self.convolution(it, true),
            Op::PlainScan(ref scan) | Op::Scan(ref scan) => self.scan(scan),
            Op::RowMean { x, out } => self.row_mean(x, out),
            Op::ColumnSum { x, out } => return Some(self.column_sum(x, out)),
            Op::RmsNorm { x, norm, out } => self.rms_norm(x, None, norm, out),
            Op::AddRmsNorm { a, b, norm, sum, out } => self.rms_norm(a, Some((b, sum)), norm, out),
            Op::Normalize { input, bias, out } => self.normalize(input, bias, out),
            Op::NormVjp(vjp) => return Some(self.norm_vjp(vjp)),
            Op::Quantize { x, codes, steps } => self.quantize(x, codes, steps),
            Op::Penalize(it) => self.penalize(it),
            Op::Mask(it) => self.mask(it),
            Op::ArgMax { x, out } => self.argmax(x, out),
            Op::Filter { logits, settings, out } => self.sample(logits, settings, out, false).named("filter"),
            Op::Sample { logits, settings, out } => self.sample(logits, settings, out, true),
            Op::AddGumbel { x, settings, out } => self.add_gumbel(x, settings, out),
            Op::LogProb(it) => self.log_prob(it),
            Op::ScreenedHead(_) => return None,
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

/// The function in `numbers.wgsl`.
fn activation_name(activation: Activation) -> &'static str {
    match activation {
        Activation::Silu => "silu",
        Activation::Relu2 => "relu2",
        Activation::Sigmoid => "sigmoid",
    }
}

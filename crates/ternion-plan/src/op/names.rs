//! What each op is called, and the family that it is switched off with.

use std::fmt;

use crate::{Finish, FusedOp, Layout, Moe, NormKind, Op, Operator, Rule};

impl Op {
    /// The name under which `plan` and `verify` list it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed { .. } => "embed",
            Self::Gather { .. } => "gather",
            Self::Binary { operator: Operator::Add, .. } => "add",
            Self::Binary { operator: Operator::Sub, .. } => "sub",
            Self::Binary { operator: Operator::Mul, .. } => "mul",
            Self::Activate { .. } => "activate",
            Self::Cast { .. } => "cast",
            Self::InverseRoot { .. } => "inverse_root",
            Self::RowMean { .. } => "row_mean",
            Self::ColumnSum { .. } => "column_sum",
            Self::RmsNorm { .. } => "rms_norm",
            Self::Quantize { .. } => "quantize",
            Self::MatMul { .. } => "matmul",
            Self::IndexedMatMul { .. } => "indexed_matmul",
            Self::Route(_) => "route",
            Self::WeightedSum { .. } => "weighted_sum",
            Self::Rotations { .. } => "rotations",
            Self::Rope { .. } => "rope",
            Self::Append { .. } => "append",
            Self::PlainAttention(_) => "plain_attention",
            Self::PlainConvolution(_) => "plain_convolution",
            Self::PlainScan(_) => "plain_scan",
            Self::Penalize(_) => "penalize",
            Self::Mask(_) => "mask",
            Self::ArgMax { .. } => "argmax",
            Self::Filter { .. } => "filter",
            Self::AddGumbel { .. } => "add_gumbel",
            Self::LogProb(_) => "log_prob",
            Self::Linear(linear) => match linear.layout() {
                Layout::Ternary(_) => "bitlinear_matmul",
                Layout::Dense(_) => "linear",
                Layout::Affine(_) => "quantized_linear",
            },
            Self::Gate { .. } => "gate",
            Self::AddRmsNorm { .. } => "add_rms_norm",
            Self::RopeAppend { .. } => "rope_append",
            Self::Attention { .. } => "attention",
            Self::Moe(_) => "moe",
            Self::Convolution(_) => "convolution",
            Self::Scan(scan) => match scan.rule {
                Rule::Selective { .. } => "selective_scan",
                Rule::GatedDelta { .. } => "gated_delta",
            },
            Self::Sample { .. } => "sample",
            Self::ScreenedHead(_) => "screened_head",
            Self::Normalize { input, .. } => match input.kind {
                NormKind::Layer => "layer_norm",
                NormKind::Rms => "rms_norm",
            },
            Self::NormVjp(vjp) => match vjp.input.kind {
                NormKind::Layer => "layer_norm_vjp",
                NormKind::Rms => "rms_norm_vjp",
            },
        }
    }

    /// Whether it only spares work that other fused ops would do, so that a back end without it lacks nothing.
    pub fn is_shortcut(&self) -> bool {
        matches!(self, Self::ScreenedHead(_))
    }

    /// Which fused op this is, or `None` for a basic one.
    pub fn fused(&self) -> Option<FusedOp> {
        match self {
            Self::Linear(linear) => Some(match linear.layout() {
                Layout::Ternary(_) => FusedOp::Bitlinear,
                Layout::Dense(_) => FusedOp::Linear,
                Layout::Affine(_) => FusedOp::QuantizedLinear,
            }),
            Self::Gate { .. } => Some(FusedOp::Gate),
            Self::AddRmsNorm { .. } => Some(FusedOp::AddRmsNorm),
            Self::RopeAppend { .. } => Some(FusedOp::RopeAppend),
            Self::Attention { .. } => Some(FusedOp::Attention),
            Self::Moe(_) => Some(FusedOp::Moe),
            Self::Convolution(_) => Some(FusedOp::Convolution),
            Self::Scan(scan) => Some(match scan.rule {
                Rule::Selective { .. } => FusedOp::SelectiveScan,
                Rule::GatedDelta { .. } => FusedOp::GatedDelta,
            }),
            Self::Sample { .. } => Some(FusedOp::Sample),
            Self::ScreenedHead(_) => Some(FusedOp::Head),
            Self::Normalize { input, .. } => Some(match input.kind {
                NormKind::Layer => FusedOp::LayerNorm,
                NormKind::Rms => FusedOp::RmsNorm,
            }),
            Self::NormVjp(vjp) => Some(match vjp.input.kind {
                NormKind::Layer => FusedOp::LayerNormVjp,
                NormKind::Rms => FusedOp::RmsNormVjp,
            }),
            Self::Embed { .. }
            | Self::Gather { .. }
            | Self::Binary { .. }
            | Self::Activate { .. }
            | Self::Cast { .. }
            | Self::InverseRoot { .. }
            | Self::RowMean { .. }
            | Self::ColumnSum { .. }
            | Self::RmsNorm { .. }
            | Self::Quantize { .. }
            | Self::MatMul { .. }
            | Self::IndexedMatMul { .. }
            | Self::Route(_)
            | Self::WeightedSum { .. }
            | Self::Rotations { .. }
            | Self::Rope { .. }
            | Self::Append { .. }
            | Self::PlainAttention(_)
            | Self::PlainConvolution(_)
            | Self::PlainScan(_)
            | Self::Penalize(_)
            | Self::Mask(_)
            | Self::ArgMax { .. }
            | Self::Filter { .. }
            | Self::AddGumbel { .. }
            | Self::LogProb(_) => None,
        }
    }
}

impl fmt::Display for Op {
    /// Such as `bitlinear_matmul+norm+gate f32[2560] -> f32[6912]`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if let Self::Linear(linear) = self {
            f.write_str(if linear.norm.is_some() { "+norm" } else { "" })?;
            f.write_str(match linear.finish {
                Finish::Store(_) => "",
                Finish::Gate { .. } => "+gate",
                Finish::Residual { .. } => "+residual",
            })?;
        }
        if let Self::Moe(Moe { norm, shared, residual, .. }) = self {
            let merged = [(norm.is_some(), "+norm"), (shared.is_some(), "+shared"), (residual.is_some(), "+residual")];
            merged.iter().filter(|(present, _)| *present).try_for_each(|(_, name)| f.write_str(name))?;
        }
        if let Self::Attention { incoming: Some(_), .. } = self {
            f.write_str("+rope_append")?;
        }
        let operands = self.operands();
        write!(f, " {}[{}]", operands.reads[0].dtype, operands.reads[0].width)?;
        if let Some(weight) = operands.weights.first() {
            write!(f, " x {}", weight.layout)?;
        }
        f.write_str(" ->")?;
        operands.writes.iter().try_for_each(|out| write!(f, " {}[{}]", out.dtype, out.width))
    }
}

//! What each op is called, and the name that it is switched off with.

use std::fmt;

use crate::{BasicOp, Epilogue, Extras, FusedOp, Fusion, Layout, Moe, NormKind, Op, Operator, Rule};

impl Op {
    /// The name under which `plan` and `verify` list it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Basic(op) => op.name(),
            Self::Fused(op) => op.name(),
        }
    }

    /// Whether it has a fallback.
    pub fn is_fused(&self) -> bool {
        matches!(self, Self::Fused(_))
    }
}

impl BasicOp {
    /// See [`Op::name`].
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed { .. } => "embed",
            Self::Gather { .. } => "gather",
            Self::Binary { operator: Operator::Add, .. } => "add",
            Self::Binary { operator: Operator::Sub, .. } => "sub",
            Self::Binary { operator: Operator::Mul, .. } => "mul",
            Self::Binary { operator: Operator::Min, .. } => "min",
            Self::Binary { operator: Operator::Max, .. } => "max",
            Self::Slice { .. } => "slice",
            Self::Join { .. } => "join",
            Self::ChangeBasis { .. } => "change_basis",
            Self::Replace { .. } => "replace",
            Self::Pool { .. } => "pool",
            Self::Activate { .. } => "activate",
            Self::Cast { .. } => "cast",
            Self::InverseRoot { .. } => "inverse_root",
            Self::RowMean { .. } => "row_mean",
            Self::Softmax { .. } => "softmax",
            Self::ColumnSum { .. } => "column_sum",
            Self::RmsNorm { .. } => "rms_norm",
            Self::Quantize { .. } => "quantize",
            Self::MatMul { .. } => "matmul",
            Self::Iota { .. } => "iota",
            Self::IndexedMatMul { .. } => "indexed_matmul",
            Self::AddExpertBias { .. } => "add_expert_bias",
            Self::KeepGroups { .. } => "keep_groups",
            Self::Route(_) => "route",
            Self::WeightedSum { .. } => "weighted_sum",
            Self::Rotations { .. } => "rotations",
            Self::Rope { .. } => "rope",
            Self::Append { .. } => "append",
            Self::Select(_) => "select",
            Self::PlainAttention(_) => "plain_attention",
            Self::PlainConvolution(_) => "plain_convolution",
            Self::PlainScan(_) => "plain_scan",
            Self::Penalize(_) => "penalize",
            Self::Mask(_) => "mask",
            Self::ArgMax { .. } => "argmax",
            Self::Filter { .. } => "filter",
            Self::PositionScales { .. } => "position_scales",
            Self::AddGumbel { .. } => "add_gumbel",
            Self::LogProb(_) => "log_prob",
        }
    }
}

impl FusedOp {
    /// See [`Op::name`].
    pub fn name(&self) -> &'static str {
        match self {
            Self::Linear(linear) => match linear.layout() {
                Layout::Ternary(_) => "bitlinear_matmul",
                Layout::Dense(_) => "linear",
                Layout::Affine(_) | Layout::Fp8(_) => "quantized_linear",
            },
            Self::Gate { .. } => "gate",
            Self::Rowwise(_) => "rowwise",
            Self::AddRmsNorm { .. } => "add_rms_norm",
            Self::NormAdd { .. } => "rms_norm_add",
            Self::RopeAppend { .. } => "rope_append",
            Self::Attention { .. } => "attention",
            Self::LatentAppend(_) => "latent_append",
            Self::LatentAttention(_) => "latent_attention",
            Self::Moe(_) => "moe",
            Self::Convolution { .. } => "convolution",
            Self::Scan(scan) => match scan.rule {
                Rule::Selective { .. } => "selective_scan",
                Rule::GatedDelta { .. } => "gated_delta",
            },
            Self::Sample { .. } => "sample",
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

    /// What switches it off.
    pub fn fusion(&self) -> Fusion {
        match self {
            Self::Linear(linear) => match linear.layout() {
                Layout::Ternary(_) => Fusion::Bitlinear,
                Layout::Dense(_) => Fusion::Linear,
                Layout::Affine(_) | Layout::Fp8(_) => Fusion::QuantizedLinear,
            },
            Self::Gate { .. } => Fusion::Gate,
            Self::Rowwise(_) => Fusion::Rowwise,
            Self::AddRmsNorm { .. } | Self::NormAdd { .. } => Fusion::AddRmsNorm,
            Self::RopeAppend { .. } | Self::LatentAppend(_) => Fusion::RopeAppend,
            Self::Attention { .. } | Self::LatentAttention(_) => Fusion::Attention,
            Self::Moe(_) => Fusion::Moe,
            Self::Convolution { .. } => Fusion::Convolution,
            Self::Scan(scan) => match scan.rule {
                Rule::Selective { .. } => Fusion::SelectiveScan,
                Rule::GatedDelta { .. } => Fusion::GatedDelta,
            },
            Self::Sample { .. } => Fusion::Sample,
            Self::Normalize { input, .. } => match input.kind {
                NormKind::Layer => Fusion::LayerNorm,
                NormKind::Rms => Fusion::RmsNorm,
            },
            Self::NormVjp(vjp) => match vjp.input.kind {
                NormKind::Layer => Fusion::LayerNormVjp,
                NormKind::Rms => Fusion::RmsNormVjp,
            },
        }
    }
}

impl fmt::Display for Op {
    /// Such as `bitlinear_matmul+norm+gate f32[2560] -> f32[6912]`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if let Self::Fused(FusedOp::Linear(linear)) = self {
            let Extras { gating, change, adapters } = &linear.extras;
            let merged = [
                (gating.is_some(), "+gating"),
                (linear.norm.is_some(), "+norm"),
                (change.is_some(), "+basis"),
                (!adapters.is_empty(), "+adapter"),
            ];
            merged.iter().filter(|(present, _)| *present).try_for_each(|(_, name)| f.write_str(name))?;
            f.write_str(match linear.epilogue {
                Epilogue::Store(_) => "",
                Epilogue::Gate { .. } => "+gate",
                Epilogue::Activate { .. } => "+activate",
                Epilogue::Residual { .. } => "+residual",
            })?;
        }
        if let Self::Fused(FusedOp::Moe(Moe { norm, shared, residual, .. })) = self {
            let merged = [(norm.is_some(), "+norm"), (shared.is_some(), "+shared"), (residual.is_some(), "+residual")];
            merged.iter().filter(|(present, _)| *present).try_for_each(|(_, name)| f.write_str(name))?;
        }
        if let Self::Fused(FusedOp::Attention { incoming: Some(_), .. }) = self {
            f.write_str("+rope_append")?;
        }
        if let Self::Fused(FusedOp::Rowwise(run)) = self {
            write!(f, "({})", Vec::from_iter(run.ops.iter().map(BasicOp::name)).join(","))?;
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

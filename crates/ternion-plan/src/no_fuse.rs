//! The fused ops by name, so that users can switch them off.

use std::str::FromStr;

/// A kind of fused op, as users name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fusion {
    /// Products over ternary weights.
    Bitlinear,
    /// Products over dense weights.
    Linear,
    /// Products over affine weights.
    QuantizedLinear,
    /// A mixture of experts.
    Moe,
    /// The causal convolution and its activation.
    Convolution,
    /// Mamba2's scan.
    SelectiveScan,
    /// The gated delta rule.
    GatedDelta,
    /// The gated activation.
    Gate,
    /// A run of small ops that treat each row alone.
    Rowwise,
    /// A residual add and the norm after it.
    AddRmsNorm,
    /// RoPE and the cache append.
    RopeAppend,
    /// Tiled and split attention.
    Attention,
    /// Choosing a token.
    Sample,
    /// A back end's [`crate::Shortcut`] from hidden states to tokens.
    Head,
    /// The CPU's products that round their input to bf16: see [`crate::Backend::allow_rounding`].
    Bf16,
    /// Layer normalization.
    LayerNorm,
    /// RMS normalization, alone or merged into a product.
    RmsNorm,
    /// The gradients of layer normalization.
    LayerNormVjp,
    /// The gradients of RMS normalization.
    RmsNormVjp,
}

impl Fusion {
    const NAMED: [(&str, Self); 19] = [
        ("bitlinear", Self::Bitlinear),
        ("linear", Self::Linear),
        ("quantized_linear", Self::QuantizedLinear),
        ("moe", Self::Moe),
        ("convolution", Self::Convolution),
        ("selective_scan", Self::SelectiveScan),
        ("gated_delta", Self::GatedDelta),
        ("gate", Self::Gate),
        ("rowwise", Self::Rowwise),
        ("add_rms_norm", Self::AddRmsNorm),
        ("rope_append", Self::RopeAppend),
        ("attention", Self::Attention),
        ("sample", Self::Sample),
        ("head", Self::Head),
        ("bf16", Self::Bf16),
        ("layer_norm", Self::LayerNorm),
        ("rms_norm", Self::RmsNorm),
        ("layer_norm_vjp", Self::LayerNormVjp),
        ("rms_norm_vjp", Self::RmsNormVjp),
    ];
}

/// The fused ops that must take their fallback. It parses from a list with commas, or `all`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NoFuse(u32);

impl NoFuse {
    /// Only basic ops run.
    pub(crate) const ALL: Self = Self(u32::MAX);

    /// Whether `op` is switched off.
    pub fn contains(self, op: Fusion) -> bool {
        self.0 & (1 << op as u32) != 0
    }
}

impl FromStr for NoFuse {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        list.split(',').map(str::trim).filter(|name| !name.is_empty()).try_fold(Self(0), |set, name| {
            // `plan` and `verify` print the op's full name, so that is accepted too.
            let short = match name {
                "bitlinear_matmul" => "bitlinear",
                "screened_head" => "head",
                _ => name,
            };
            match Fusion::NAMED.iter().find(|(known, _)| *known == short) {
                Some(&(_, op)) => Ok(Self(set.0 | 1 << op as u32)),
                None if name == "all" => Ok(Self::ALL),
                None => {
                    let known = Fusion::NAMED.map(|(known, _)| known).join(", ");
                    Err(format!("`{name}` is not a fused op; choose from {known}, or all"))
                }
            }
        })
    }
}

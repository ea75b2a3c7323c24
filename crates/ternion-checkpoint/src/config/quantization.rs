//! The blocks of `config.json` that say how weights are packed.

use serde_json::json;

use super::{Architecture, Mlx, Ternary, text_part};
use crate::Result;
use crate::json::Object;

/// The packed formats that a checkpoint declares. MLX's BitNet has both: ternary layers and an affine embedding.
pub struct Quantization {
    pub ternary: Option<Ternary>,
    pub mlx: Option<Mlx>,
}

impl Quantization {
    /// Every other format is refused.
    pub fn parse(file: &Object, architecture: Architecture) -> Result<Self> {
        let is_declared_outside = file.get("quantization").or(file.get("quantization_config")).is_some();
        let config = if is_declared_outside { file.clone() } else { text_part(file)? };
        let block = config.object("quantization_config")?;
        let method = block.as_ref().map(|block| block.string("quant_method")).transpose()?.flatten();
        // MLX writes `quantization`, and mirrors it with no method.
        let mirror = block.clone().filter(|block| method.is_none() && block.mentions("bits"));
        let mlx = config.object("quantization")?.or(mirror).map(|block| Mlx::parse(&block)).transpose()?;

        let ternary = match (&block, method) {
            (Some(block), Some("bitnet")) => Some(Ternary::parse(block)?),
            (Some(block), None) if mlx.is_none() => return Err(block.missing("quant_method")),
            (Some(block), Some(other)) if mlx.is_none() => {
                let problem = format_args!("is `{other}`; only float, `bitnet` and MLX affine weights are supported");
                return Err(block.error("quant_method", problem));
            }
            // The mirror replaces BitNet's own block, and mlx-lm then always multiplies by the scales.
            _ if mlx.is_some() && architecture == Architecture::BitNet => {
                Some(Ternary::parse(&Object::literal("", &json!({"linear_class": "autobitlinear"})))?)
            }
            _ => None,
        };
        Ok(Self { ternary, mlx })
    }
}

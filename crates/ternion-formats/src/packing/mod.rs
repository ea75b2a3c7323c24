//! The blocks of `config.json` that say how weights are packed.

mod fp8;
mod integers;
mod mlx;
mod rotations;
mod ternary;

pub use fp8::Fp8Schemes;
pub(crate) use fp8::Scheme;
pub use integers::Integers;
pub(crate) use integers::Method;
pub use mlx::Mlx;
pub(crate) use mlx::Packing;
pub use ternary::{LinearClass, Ternary};

use std::collections::HashMap;

use crate::json::Object;
use crate::{Error, Result};

/// What to do about a format that is not supported.
pub(crate) const OTHER_RELEASES: &str = "use the model's float, MLX or GGUF release";

/// The packed formats that a checkpoint declares. MLX's BitNet has both: ternary layers and an affine embedding.
pub struct Quantization {
    /// Transformers' `bitnet` method.
    pub ternary: Option<Ternary>,
    /// mlx-lm's affine codes.
    pub mlx: Option<Mlx>,
    /// Eight-bit floats.
    pub fp8: Option<Fp8Schemes>,
    /// AWQ, GPTQ, or compressed-tensors' integers.
    pub integers: Option<Integers>,
    /// Whether it is transformers' `mxfp4`, whose tensors say all that there is to know.
    pub is_mxfp4: bool,
    /// The size of the Hadamard transform's blocks, for each module whose input is rotated.
    pub rotations: HashMap<String, usize>,
}

impl Quantization {
    /// Every other format is refused.
    pub fn parse(file: &Object) -> Result<Self> {
        let is_declared_outside = file.get("quantization").or(file.get("quantization_config")).is_some();
        let config = if is_declared_outside { file.clone() } else { file.text_part()? };
        let block = config.object("quantization_config")?;
        let method = block.as_ref().map(|block| block.string("quant_method")).transpose()?.flatten();
        // MLX writes `quantization`, and mirrors it with no method.
        let mirror = block.clone().filter(|block| method.is_none() && block.mentions("bits"));
        let mlx = config.object("quantization")?.or(mirror).map(|block| Mlx::parse(&block)).transpose()?;

        let fp8 = block.as_ref().map(|block| Fp8Schemes::parse(block, method)).transpose()?.flatten();
        let integers = block.as_ref().map(|block| Integers::parse(block, method)).transpose()?.flatten();
        let ternary = match (&block, method) {
            (Some(block), Some("bitnet")) => Some(Ternary::parse(block)?),
            (_, Some("mxfp4")) => None,
            (Some(block), _) if mlx.is_none() && fp8.is_none() && integers.is_none() => {
                return Err(refusal(block, method));
            }
            _ => None,
        };
        Ok(Self { ternary, mlx, fp8, integers, is_mxfp4: method == Some("mxfp4"), rotations: rotations::parse(file)? })
    }

    /// Whether it declares any format but the ternary one, whose weights may be stored as floats.
    pub fn is_packed(&self) -> bool {
        self.mlx.is_some() || self.fp8.is_some() || self.integers.is_some() || self.is_mxfp4
    }
}

fn refusal(block: &Object, method: Option<&str>) -> Error {
    // Older blocks name no method, but have keys that only bitsandbytes has.
    let key =
        ["load_in_4bit", "load_in_8bit"].into_iter().find(|key| block.get(key).is_some_and(|value| value == true));
    match (method, key) {
        (Some(method), _) => {
            block.error("quant_method", format_args!("is `{method}`, which is not supported; {OTHER_RELEASES}"))
        }
        (None, Some(key)) => {
            block.error(key, format_args!("is for bitsandbytes, which is not supported; {OTHER_RELEASES}"))
        }
        (None, None) => block.missing("quant_method"),
    }
}

/// The value of `key`, which must be one of `known` if it is there.
pub(crate) fn expect<'a>(json: &Object, key: &str, known: &[&'a str]) -> Result<Option<&'a str>> {
    let find = |value: &str| {
        let found = known.iter().copied().find(|known| known.eq_ignore_ascii_case(value));
        found.ok_or_else(|| json.error(key, format_args!("is `{value}`, which is not supported; {OTHER_RELEASES}")))
    };
    json.string(key)?.map(find).transpose()
}

//! Checks of the sizes of Mamba2 and the gated delta rule. Their keys differ by family, so the caller names them.

use ternion_formats::Result;
use ternion_formats::json::Object;
use ternion_plan::{Activation, ScanShape};

use super::values::{Expansion, HeadDim, Heads, HiddenAct, OrAuto, Size, StateSize};

const MAX_CHANNELS: usize = 1 << 16;

/// The heads of a scan, if they fit together. Each count comes with its key in `source`.
pub fn check_scan(
    source: &Object,
    (heads_key, Size(heads)): (&str, Heads),
    (key_heads_key, Size(key_heads)): (&str, Heads),
    Size(key_dim): StateSize,
    Size(value_dim): HeadDim,
) -> Result<ScanShape> {
    if !heads.is_multiple_of(key_heads) {
        let problem = format_args!("is {heads}, which is not a multiple of `{key_heads_key}` ({key_heads})");
        return Err(source.error(heads_key, problem));
    }
    let shape = ScanShape { heads, key_heads, key_dim, value_dim, alternating: false };
    if shape.input_width() > MAX_CHANNELS {
        let problem = format_args!("and `{key_heads_key}` give the convolution more than {MAX_CHANNELS} channels");
        return Err(source.error(heads_key, problem));
    }
    Ok(shape)
}

/// The width of Mamba2's heads, which together must be a stated multiple of the hidden size.
pub fn mamba_head_dim(
    json: &Object,
    (heads_key, Size(heads)): (&str, Heads),
    (expand_key, Size(expand)): (&str, Expansion),
    OrAuto(stated): OrAuto<HeadDim>,
    hidden_size: usize,
) -> Result<HeadDim> {
    let inner = expand * hidden_size;
    let head_dim = stated.map_or((inner / heads).min(HeadDim::MAX), |stated| stated.0);
    if heads * head_dim != inner {
        let problem =
            format_args!("is {heads}, but heads of {head_dim} must fill `{expand_key}` * `hidden_size` ({inner})");
        return Err(json.error(heads_key, problem));
    }
    Ok(Size(head_dim))
}

/// The activation under `key` would also follow a recurrent layer's convolution, where the kernels have SiLU.
pub fn expect_silu(source: &Object, key: &str) -> Result<()> {
    match source.field::<HiddenAct>(key)? {
        Some(HiddenAct(activation)) if activation != Activation::Silu => {
            let name = source.string(key)?.unwrap_or_default();
            Err(source.error(key, format_args!("is `{name}`; {}", HiddenAct::SUPPORTED)))
        }
        Some(_) | None => Ok(()),
    }
}

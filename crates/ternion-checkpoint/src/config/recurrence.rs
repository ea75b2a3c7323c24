//! The shape of Mamba2 and gated-delta layers.

use serde_json::Value;
use ternion_plan::ScanShape;

use super::{Architecture, MAX_HEAD_DIM, MAX_HEADS};
use crate::Result;
use crate::json::Object;

const MAX_EXPANSION: usize = 64;
const MAX_TAPS: usize = 8;
const MAX_CHANNELS: usize = 1 << 16;

/// What a model's recurrent layers share.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RecurrenceConfig {
    /// The heads. Mamba2's groups are the key heads, and its state size is their width.
    pub shape: ScanShape,
    /// The tokens that the convolution sees.
    pub taps: usize,
    /// Whether the convolution has a bias.
    pub convolution_bias: bool,
    /// Whether the projections have biases.
    pub bias: bool,
    /// The least and the greatest time step of Mamba2.
    pub step_limits: [f32; 2],
}

impl RecurrenceConfig {
    pub(super) fn parse(json: &Object, architecture: Architecture, hidden_size: usize) -> Result<Self> {
        if architecture.has_delta_rule() {
            return Self::gated_delta(json);
        }
        let key = |mamba2, granite| if architecture == Architecture::Mamba2 { mamba2 } else { granite };
        let (heads_key, expand_key) = (key("num_heads", "mamba_n_heads"), key("expand", "mamba_expand"));
        let (heads, inner) = (json.size(heads_key, MAX_HEADS)?, json.size(expand_key, MAX_EXPANSION)? * hidden_size);
        let head_dim_key = key("head_dim", "mamba_d_head");
        let head_dim = match json.get(head_dim_key).is_some_and(|value| value == "auto") {
            true => (inner / heads).min(MAX_HEAD_DIM),
            false => json.size(head_dim_key, MAX_HEAD_DIM)?,
        };
        if heads * head_dim != inner {
            let problem =
                format_args!("is {heads}, but heads of {head_dim} must fill `{expand_key}` * `hidden_size` ({inner})");
            return Err(json.error(heads_key, problem));
        }
        let keys = [heads_key, key("n_groups", "mamba_n_groups"), key("state_size", "mamba_d_state")];
        Ok(Self {
            shape: shape(json, keys, head_dim)?,
            taps: taps(json, key("conv_kernel", "mamba_d_conv"))?,
            convolution_bias: json.is_set(key("use_conv_bias", "mamba_conv_bias"))?,
            bias: json.is_set(key("use_bias", "mamba_proj_bias"))?,
            step_limits: step_limits(json)?.unwrap_or([0.0, f32::INFINITY]),
        })
    }

    fn gated_delta(json: &Object) -> Result<Self> {
        let keys = ["linear_num_value_heads", "linear_num_key_heads", "linear_key_head_dim"];
        let shape = shape(json, keys, json.size("linear_value_head_dim", MAX_HEAD_DIM)?)?;
        Ok(Self { shape, taps: taps(json, "linear_conv_kernel_dim")?, ..Self::default() })
    }
}

fn shape(json: &Object, [heads_key, key_heads_key, key_dim_key]: [&str; 3], value_dim: usize) -> Result<ScanShape> {
    let (heads, key_heads) = (json.size(heads_key, MAX_HEADS)?, json.size(key_heads_key, MAX_HEADS)?);
    if !heads.is_multiple_of(key_heads) {
        let problem = format_args!("is {heads}, which is not a multiple of `{key_heads_key}` ({key_heads})");
        return Err(json.error(heads_key, problem));
    }
    let key_dim = json.size(key_dim_key, ScanShape::MAX_KEY_DIM)?;
    let shape = ScanShape { heads, key_heads, key_dim, value_dim, alternating: false };
    if shape.input_width() > MAX_CHANNELS {
        let problem = format_args!("and `{key_heads_key}` give the convolution more than {MAX_CHANNELS} channels");
        return Err(json.error(heads_key, problem));
    }
    Ok(shape)
}

fn taps(json: &Object, key: &str) -> Result<usize> {
    json.integer(key, 2..=MAX_TAPS)?.ok_or_else(|| json.missing(key))
}

fn step_limits(json: &Object) -> Result<Option<[f32; 2]>> {
    let number = |value: &Value| value.as_f64().or_else(|| value.get("__float__")?.as_str()?.parse().ok());
    json.typed("time_step_limit", "a least and a greatest step", |value| {
        let [least, greatest] = value.as_array()?.as_slice() else { return None };
        let [least, greatest] = [number(least)? as f32, number(greatest)? as f32];
        (least <= greatest && least < f32::INFINITY && greatest >= 0.0).then_some([least.max(0.0), greatest])
    })
}

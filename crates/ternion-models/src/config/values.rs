//! The types of settings, with their limits. They serve `config.json` and GGUF's metadata alike.
//!
//! Each error continues a sentence that starts with the setting's key.

use std::fmt::Display;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use ternion_formats::json::mismatch;
use ternion_plan::{Activation, Routing, ScanShape};

/// A whole number from `MIN` to `MAX`.
#[derive(Clone, Copy)]
pub struct Size<const MAX: usize, const MIN: usize = 1>(pub usize);

// Far above any published model, yet the largest product, a full-length f32 KV cache, stays below 2^58 bytes.
pub type VocabSize = Size<{ 1 << 22 }>;
pub type HiddenSize = Size<{ 1 << 17 }>;
pub type Width = Size<{ 1 << 19 }>;
/// The width of a block that may be absent.
pub type WidthOrZero = Size<{ Width::MAX }, 0>;
pub type Layers = Size<{ 1 << 10 }>;
pub type Heads = Size<{ 1 << 10 }>;
pub type HeadDim = Size<{ 1 << 10 }>;
pub type Context = Size<{ 1 << 24 }>;
pub type ExpertCount = Size<{ Routing::MAX_EXPERTS }>;
pub type StateSize = Size<{ ScanShape::MAX_KEY_DIM }>;
pub type Expansion = Size<64>;
pub type Taps = Size<8, 2>;

impl<const MAX: usize, const MIN: usize> Size<MAX, MIN> {
    pub const MAX: usize = MAX;
}

impl<'de, const MAX: usize, const MIN: usize> Deserialize<'de> for Size<MAX, MIN> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let convert = |value: &Value| usize::try_from(value.as_u64()?).ok().filter(|it| (MIN..=MAX).contains(it));
        checked(Value::deserialize(source)?, format_args!("a whole number from {MIN} to {MAX}"), convert).map(Self)
    }
}

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident($float:ty): $least:literal to $most:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $name(pub $float);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
                let expected = format_args!("a number from {:?} to {:?}", $least, $most);
                let convert = |value: &Value| value.as_f64().filter(|number| ($least..=$most).contains(number));
                checked(Value::deserialize(source)?, expected, convert).map(|number| Self(number as $float))
            }
        }
    )*};
}

numbers! {
    /// What a norm adds to the mean square.
    Epsilon(f32): 1e-30 to 1.0;
    /// A constant factor in a forward pass.
    Multiplier(f32): 1e-6 to 1e6;
    /// The base of RoPE's frequencies.
    Theta(f64): 1.0 to 1e15;
    /// A factor in the scaling of RoPE.
    Stretch(f64): 1e-6 to 1e6;
    /// A setting of YaRN, for which zero means the usual one.
    Correction(f64): 0.0 to 1e6;
}

/// False if it is null or absent.
#[derive(Clone, Copy)]
pub struct Flag(pub bool);

impl<'de> Deserialize<'de> for Flag {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let value = Option::deserialize(source)?.unwrap_or(Value::Bool(false));
        checked(value, "true or false", Value::as_bool).map(Self)
    }
}

/// The nonlinearity of a feed-forward gate, which is SiLU if it is null or absent.
#[derive(Clone, Copy)]
pub struct HiddenAct(pub Activation);

impl HiddenAct {
    /// What a refusal says is supported.
    pub const SUPPORTED: &str =
        "only `silu` is supported, and `relu2` and the forms of `gelu` if no layer is recurrent";
}

impl<'de> Deserialize<'de> for HiddenAct {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let value = Option::deserialize(source)?.unwrap_or(Value::from("silu"));
        match checked::<_, D::Error>(value, "a string", |value| value.as_str().map(str::to_owned))?.as_str() {
            "silu" | "swish" => Ok(Self(Activation::Silu)),
            "gelu" | "gelu_python" => Ok(Self(Activation::Gelu)),
            "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" => Ok(Self(Activation::GeluTanh)),
            "relu2" => Ok(Self(Activation::Relu2)),
            other => Err(D::Error::custom(format_args!("is `{other:.100}`; {}", Self::SUPPORTED))),
        }
    }
}

/// `None` for the word `auto`.
#[derive(Clone, Copy)]
pub struct OrAuto<T>(pub Option<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for OrAuto<T> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(source)?;
        (value != "auto").then(|| T::deserialize(value)).transpose().map(Self).map_err(D::Error::custom)
    }
}

/// Some layers, by their numbers from zero.
pub struct LayerList(pub Vec<usize>);

impl<'de> Deserialize<'de> for LayerList {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let convert = |value: &Value| value.as_array()?.iter().map(|it| usize::try_from(it.as_u64()?).ok()).collect();
        checked(Value::deserialize(source)?, "a list of layer numbers", convert).map(Self)
    }
}

/// The least and the greatest time step of Mamba2. There are no limits if it is null or absent.
#[derive(Clone, Copy)]
pub struct StepLimits(pub [f32; 2]);

impl<'de> Deserialize<'de> for StepLimits {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let Some(value) = Option::deserialize(source)? else { return Ok(Self([0.0, f32::INFINITY])) };
        let number = |value: &Value| value.as_f64().or_else(|| value.get("__float__")?.as_str()?.parse().ok());
        checked(value, "a least and a greatest step", |value| {
            let [least, greatest] = value.as_array()?.as_slice() else { return None };
            let [least, greatest] = [number(least)? as f32, number(greatest)? as f32];
            (least <= greatest && least < f32::INFINITY && greatest >= 0.0).then_some(Self([least.max(0.0), greatest]))
        })
    }
}

/// The value as `convert` reads it. A null overrides a default, as it does in Python, and so leaves the key missing.
fn checked<T, E: Error>(
    value: Value,
    expected: impl Display,
    convert: impl FnOnce(&Value) -> Option<T>,
) -> Result<T, E> {
    if value.is_null() {
        return Err(E::custom("is missing"));
    }
    convert(&value).ok_or_else(|| E::custom(mismatch(expected, &value)))
}

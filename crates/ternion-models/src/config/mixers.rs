//! How each layer sees earlier tokens, as `layer_types` lists it.

use ternion_formats::Result;
use ternion_formats::json::Object;

/// What a family has besides full attention.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Other {
    Nothing,
    Window,
    /// With any names of its own that a family has for the layers that attend.
    Recurrence(&'static [&'static str]),
}

/// Each layer's window. Where a config has no list, `slides` says which layers have the window.
pub fn windows(
    json: &Object,
    layers: usize,
    window: Option<usize>,
    slides: impl Fn(usize) -> Result<bool>,
) -> Result<Vec<Option<usize>>> {
    let sliding = pattern(json, layers, window.map_or(Other::Nothing, |_| Other::Window), true, slides)?;
    Ok(sliding.into_iter().map(|slides| window.filter(|_| slides)).collect())
}

/// Whether each layer is recurrent. Where a config has no list, `recurs` says.
pub fn recurrent(json: &Object, layers: usize, recurs: impl Fn(usize) -> Result<bool>) -> Result<Vec<bool>> {
    recurrent_beside(json, layers, &[], recurs)
}

/// Likewise, where a layer that attends may also have one of these `names`.
pub fn recurrent_beside(
    json: &Object,
    layers: usize,
    names: &'static [&'static str],
    recurs: impl Fn(usize) -> Result<bool>,
) -> Result<Vec<bool>> {
    pattern(json, layers, Other::Recurrence(names), true, recurs)
}

/// For each layer, false if it is the last of a `period`.
pub fn periodic(layers: usize, period: usize) -> Vec<bool> {
    (1..=layers).map(|layer| !layer.is_multiple_of(period)).collect()
}

/// Whether each layer's entry in the list under `key` is not zero, if there is such a list.
pub fn nonzero(json: &Object, key: &str, layers: usize) -> Result<Option<Vec<bool>>> {
    json.typed(key, format_args!("a list with a number for each of the {layers} layers"), |list| {
        list.as_array()?.get(..layers)?.iter().map(|entry| Some(entry.as_f64()? != 0.0)).collect()
    })
}

/// Refuses a list that has anything but attention with this window, which transformers gives every layer regardless.
pub fn expect_all_attend(json: &Object, layers: usize, window: Option<usize>) -> Result<()> {
    pattern(json, layers, window.map_or(Other::Nothing, |_| Other::Window), window.is_none(), |_| Ok(true)).map(drop)
}

/// Likewise for a family that has only recurrences.
pub fn expect_all_recur(json: &Object, layers: usize) -> Result<()> {
    pattern(json, layers, Other::Recurrence(&[]), false, |_| Ok(true)).map(drop)
}

/// Whether each layer has the `other` mixer.
fn pattern(
    json: &Object,
    layers: usize,
    other: Other,
    allows_full: bool,
    unlisted: impl Fn(usize) -> Result<bool>,
) -> Result<Vec<bool>> {
    let key = if json.get("layers_block_type").is_some() { "layers_block_type" } else { "layer_types" };
    let Some(names) = json.strings(key)? else { return (0..layers).map(unlisted).collect() };
    if names.len() != layers {
        return Err(json.error(key, format_args!("has {} entries, but `num_hidden_layers` is {layers}", names.len())));
    }
    let is_other = |name| match (name, other) {
        ("full_attention" | "attention", _) if allows_full => Ok(false),
        (_, Other::Recurrence(names)) if names.contains(&name) => Ok(false),
        ("sliding_attention", Other::Window) => Ok(true),
        ("linear_attention" | "mamba" | "conv", Other::Recurrence(_)) => Ok(true),
        ("sliding_attention", _) => Err(json.error(key, "has `sliding_attention`, but no `sliding_window` is in use")),
        _ => Err(json.error(key, format_args!("has `{name}`, which this model cannot have"))),
    };
    names.into_iter().map(is_other).collect()
}

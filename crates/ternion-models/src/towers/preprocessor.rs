//! The settings that transformers' image processors spell alike.

use std::path::Path;

use ternion_formats::file;
use ternion_image::Filter;

use super::prelude::*;
use crate::config::expect;

/// With no file, the defaults of its class would seldom be those that the model was trained with.
pub fn read(folder: &Path) -> Result<Object> {
    let [nesting, own] = file::PROCESSORS.map(|name| folder.join(name));
    let nested = Object::read_optional(&nesting)?.map(|it| it.object("image_processor")).transpose()?.flatten();
    nested.map_or_else(|| Object::read(&own), Ok)
}

/// The means and deviations of CLIP's training images, and its filter.
pub fn clip_defaults() -> serde_json::Value {
    json!({"resample": 3, "image_mean": [0.481_454_66, 0.457_827_5, 0.408_210_73], "image_std": [0.268_629_54, 0.261_302_58, 0.275_777_11]})
}

/// `json` has its class's defaults, where those are not a mean and a deviation of one half.
pub fn processor(json: &Object, sizing: Sizing, patch: usize, merge: usize) -> Result<Processor> {
    expect(json, "do_resize", &json!(true))?;
    expect(json, "do_center_crop", &json!(false))?;
    let filter = |value: &serde_json::Value| {
        [Filter::Lanczos, Filter::Bilinear, Filter::Bicubic].get(value.as_u64()?.checked_sub(1)? as usize).copied()
    };
    let filter = json
        .typed("resample", "1, 2 or 3 (Lanczos, bilinear or bicubic)", filter)?
        .ok_or_else(|| json.missing("resample"))?;
    let factor = match json.flag("do_rescale")? {
        Some(false) => 1.0,
        Some(true) | None => json.number("rescale_factor", 1e-6..=1e6)?.unwrap_or(1.0 / 255.0),
    };
    let [means, deviations] = match json.flag("do_normalize")? {
        Some(false) => [[0.0; 3], [1.0; 3]],
        Some(true) | None => [colours(json, "image_mean", -1e6)?, colours(json, "image_std", 1e-6)?],
    };
    let scalings = [0, 1, 2].map(|it| [(factor / deviations[it]) as f32, (-means[it] / deviations[it]) as f32]);
    Ok(Processor { sizing, filter, patch, merge, scalings })
}

/// A number for each, or one for them all.
fn colours(json: &Object, key: &str, least: f64) -> Result<[f64; 3]> {
    let convert = |value: &serde_json::Value| {
        let numbers = value.as_f64().map(|it| [it; 3]).or_else(|| <[f64; 3]>::deserialize(value).ok())?;
        numbers.iter().all(|it| (least..=1e6).contains(it)).then_some(numbers)
    };
    Ok(json.typed(key, format_args!("three numbers from {least:e} to 1e6"), convert)?.unwrap_or([0.5; 3]))
}

/// The number under `key` in the object `outer`, such as `size.longest_edge`.
pub fn edge(json: &Object, outer: &str, key: &str, most: usize) -> Result<Option<usize>> {
    Ok(json.object(outer)?.map(|it| it.integer(key, 1..=most)).transpose()?.flatten())
}

//! The images in a request. They come as data: the server fetches no URL and opens no path on a client's word.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde_json::Value;
use ternion_image::{Error, Image, MAX_BYTES};

use super::{Field, Fields};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
const ONLY_DATA: &str = "the server takes an image only as data in base64, such as `data:image/png;base64,...`; it fetches no URL and opens no path or stored file";
/// The keys under which the protocols have the data of images and other attachments.
const DATA_KEYS: [&str; 7] = ["url", "image_url", "data", "images", "file_data", "video_url", "audio_url"];

/// Where a part has its image: OpenAI's protocols under `image_url`, and Anthropic's under `source`.
pub fn source_of(part: &mut Fields) -> Option<Field> {
    let source = part.take("image_url").or_else(|| part.take("source"))?;
    if source.value.is_string() {
        return Some(source);
    }
    let mut fields = source.object().ok()?;
    fields.take("data").or_else(|| fields.take("url"))
}

/// The image in a data URL or in plain base64, or why there is none. Its stated type is ignored, since clients often guess it.
pub fn decode(source: Option<&Field>) -> Result<Image, String> {
    let text = source.and_then(|source| source.value.as_str()).ok_or(ONLY_DATA)?.trim();
    let is_data_url = text.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"));
    let encoded = if is_data_url { text.split_once(";base64,").ok_or(ONLY_DATA)?.1 } else { text };
    // Encoders break their lines, and some use the alphabet for URLs.
    let plain = |byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        other => other,
    };
    let encoded = Vec::from_iter(encoded.bytes().filter(|byte| !byte.is_ascii_whitespace()).map(plain));
    if encoded.len() > MAX_BYTES.div_ceil(3) * 4 {
        return Err(Error::TooManyBytes.to_string());
    }
    match BASE64.decode(encoded) {
        Ok(bytes) => Image::new(bytes).map_err(|why| why.to_string()),
        Err(why) if is_data_url => Err(format!("the image's base64 is damaged: {why}")),
        Err(_) => Err(ONLY_DATA.into()),
    }
}

/// How much of `json` is the data of attachments.
pub fn data_bytes(json: &Value) -> usize {
    let of_entry = |(key, value): (&String, &Value)| match value {
        Value::String(data) if DATA_KEYS.contains(&key.as_str()) => data.len(),
        Value::Array(items) if key == "images" => items.iter().filter_map(Value::as_str).map(str::len).sum(),
        Value::Null | Value::Bool(_) | Value::Number(_) | Value::String(_) | Value::Array(_) | Value::Object(_) => {
            data_bytes(value)
        }
    };
    match json {
        Value::Array(items) => items.iter().map(data_bytes).sum(),
        Value::Object(entries) => entries.iter().map(of_entry).sum(),
        Value::Null | Value::Bool(_) | Value::Number(_) | Value::String(_) => 0,
    }
}

//! From a request's bytes to JSON, within limits.

use std::borrow::Cow;

use serde_json::Value;
use ternion_text::json;

use super::images;
use crate::{ApiError, Result};

/// Of a request, but for its images. It has room for a million tokens.
pub const MAX_TEXT_BYTES: usize = 8 << 20;
/// Each takes 72 bytes once it is parsed, though its text may take two.
const MAX_VALUES: usize = 1 << 21;
/// Each list or object takes some 400 bytes more.
const MAX_CONTAINERS: usize = 1 << 18;

/// Parses a request. A lone surrogate, which JavaScript writes for a text that was cut inside an emoji, becomes U+FFFD.
/// A number that 64 bits would round is [wrapped](json).
pub fn parse_json(bytes: &[u8]) -> Result<Value> {
    let json = Allowance { values: MAX_VALUES, containers: MAX_CONTAINERS }.parse(without_mark(bytes))?;
    let json = json.map_err(|cause| ApiError::malformed(format!("the request is not valid JSON in UTF-8: {cause}")))?;
    // An encoder that escapes slashes adds one byte in 64 to base64, and one that breaks its lines as many again.
    if bytes.len() > MAX_TEXT_BYTES && bytes.len() > MAX_TEXT_BYTES + images::data_bytes(&json) / 16 * 17 {
        return Err(ApiError::too_large(format!(
            "the request is over the limit of {} MiB, not counting its images",
            MAX_TEXT_BYTES >> 20
        )));
    }
    Ok(json)
}

/// What is left of the JSON that a request may have parsed.
pub struct Allowance {
    values: usize,
    containers: usize,
}

impl Default for Allowance {
    /// For the JSON beside a body's own, such as that in its strings: half as much, all of it together.
    fn default() -> Self {
        Self { values: MAX_VALUES / 2, containers: MAX_CONTAINERS / 2 }
    }
}

impl Allowance {
    /// Reads JSON as [`parse_json`] does. It fails if that takes more than is left.
    pub fn parse(&mut self, bytes: &[u8]) -> Result<serde_json::Result<Value>> {
        Ok(serde_json::from_slice(&scan(&json::wrap(bytes), self)?))
    }
}

/// A request without the byte-order mark that an editor saved, and that `curl -d @FILE` sends too.
pub fn without_mark(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// Counts the values before any is allocated, and mends the surrogates. What is malformed is left to the parser.
fn scan<'a>(bytes: &'a [u8], left: &mut Allowance) -> Result<Cow<'a, [u8]>> {
    let mut mended = Cow::Borrowed(bytes);
    let mut values = 0;
    let mut containers = 0;
    let mut is_in_string = false;
    let mut at = 0;
    while let Some(&byte) = bytes.get(at) {
        match (byte, is_in_string) {
            (b'"', _) => is_in_string = !is_in_string,
            (b',', false) => values += 1,
            (b'[' | b'{', false) => containers += 1,
            (b'\\', true) => match (escaped_unit(bytes, at), escaped_unit(bytes, at + 6)) {
                (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => at += 11,
                (Some(0xd800..=0xdfff), _) => mended.to_mut()[at + 2..at + 6].copy_from_slice(b"fffd"),
                _ => at += 1,
            },
            _ => {}
        }
        at += 1;
    }
    if values + containers > left.values || containers > left.containers {
        return Err(ApiError::too_large(format!(
            "the request has too much JSON: the limits are {MAX_VALUES} values and {MAX_CONTAINERS} lists and objects, \
             and half of that in the arguments of past calls, or in stored items"
        )));
    }
    left.values -= values + containers;
    left.containers -= containers;
    Ok(mended)
}

/// The UTF-16 code unit of an escape such as `\u00e9` that begins at `at`.
fn escaped_unit(bytes: &[u8], at: usize) -> Option<u16> {
    let digits = bytes.get(at..at + 6)?.strip_prefix(b"\\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn surrogates_are_read_as_a_lossy_decoder_of_utf_16_reads_them() {
        let parts: [(&str, &[u16]); 6] = [
            (r"\ud83d", &[0xd83d]),
            (r"\uDE00", &[0xde00]),
            (r"\u0041", &[0x41]),
            (r"\\", &[0x5c]),
            (r#"\""#, &[0x22]),
            ("ud83d", &[0x75, 0x64, 0x38, 0x33, 0x64]),
        ];
        for number in 0..parts.len().pow(4) {
            let chosen = [0, 1, 2, 3].map(|place| parts[number / parts.len().pow(place) % parts.len()]);
            let escaped = chosen.map(|(escaped, _)| escaped).concat();
            let text = String::from_utf16_lossy(&chosen.map(|(_, units)| units).concat());
            let parsed = parse_json(format!(r#"{{"{escaped}": "{escaped}"}}"#).as_bytes());
            assert_eq!(parsed.unwrap(), json!({text.clone(): text}), "{escaped}");
        }
    }

    #[test]
    fn only_values_outside_strings_count_towards_the_limits() {
        let lists = |count: usize| format!("[{}[]]", "[],".repeat(count - 2));
        assert!(parse_json(lists(MAX_CONTAINERS).as_bytes()).is_ok());
        assert!(parse_json(lists(MAX_CONTAINERS + 1).as_bytes()).is_err());
        assert!(parse_json(format!("[{}1]", "1,".repeat(MAX_VALUES)).as_bytes()).is_err());
        assert!(parse_json(format!(r#""\"{}""#, "[,".repeat(MAX_VALUES)).as_bytes()).is_ok());
    }
}

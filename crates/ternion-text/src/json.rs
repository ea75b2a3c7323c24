//! JSON whose numbers keep their digits.
//!
//! A [`Value`] holds a number in 64 bits. serde_json can hold more, but only by a feature that would change how every
//! program that links Ternion parses its own JSON. So a number that 64 bits would round is *wrapped*: it travels as an
//! object with the one key `$ternion::number`, and is unwrapped when it is written.

use std::borrow::Cow;

use serde::de::IgnoredAny;
use serde_json::{Number, Value};

const KEY: &str = "$ternion::number";
const BEFORE: &str = r#"{"$ternion::number":""#;
const AFTER: &str = r#""}"#;

/// Parses `json`, and wraps its long numbers.
pub fn parse(json: &str) -> serde_json::Result<Value> {
    serde_json::from_slice(&wrap(json.as_bytes()))
}

/// `json` with its long numbers wrapped, for any parser.
pub fn wrap(json: &[u8]) -> Cow<'_, [u8]> {
    let mut wrapped = Vec::new();
    let mut copied = 0;
    let mut in_string = false;
    let mut at = 0;
    while let Some(&byte) = json.get(at) {
        let mut length = 1;
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => length = 2,
            b'-' | b'0'..=b'9' if !in_string => {
                length = json[at..].iter().take_while(|byte| b"0123456789+-.eE".contains(byte)).count();
                let number = &json[at..at + length];
                if str::from_utf8(number).is_ok_and(is_long) {
                    for part in [&json[copied..at], BEFORE.as_bytes(), number, AFTER.as_bytes()] {
                        wrapped.extend_from_slice(part);
                    }
                    copied = at + length;
                }
            }
            _ => {}
        }
        at += length;
    }
    if copied == 0 {
        return json.into();
    }
    wrapped.extend_from_slice(&json[copied..]);
    wrapped.into()
}

/// The number as it was written, if `value` is a wrapped one.
pub fn digits(value: &Value) -> Option<&str> {
    let entries = value.as_object().filter(|entries| entries.len() == 1)?;
    entries.get(KEY)?.as_str().filter(|text| is_number(text))
}

/// Compact JSON, with the numbers unwrapped.
pub fn to_string(value: &Value) -> String {
    let json = value.to_string();
    if !json.contains(BEFORE) {
        return json;
    }
    // A string has its quotes escaped, so no text can pass for a wrapper.
    let mut parts = json.split(BEFORE);
    let mut unwrapped = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match part.split_once(AFTER).filter(|(number, _)| is_number(number)) {
            Some((number, rest)) => unwrapped.extend([number, rest]),
            None => unwrapped.extend([BEFORE, part]),
        }
    }
    unwrapped
}

/// Replaces each wrapped number with the nearest finite `f64`, for code that computes with it.
pub fn round(value: &mut Value) {
    if let Some(number) = digits(value).and_then(|text| text.parse::<f64>().ok()) {
        *value = number.clamp(f64::MIN, f64::MAX).into();
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(round),
        Value::Object(entries) => entries.values_mut().for_each(round),
        Value::Null | Value::Bool(_) | Value::Number(_) | Value::String(_) => {}
    }
}

/// Whether `text` is a number in JSON's syntax, of any size.
pub(crate) fn is_number(text: &str) -> bool {
    text.starts_with(|first: char| first == '-' || first.is_ascii_digit())
        && text.ends_with(|last: char| last.is_ascii_digit())
        && serde_json::from_str::<IgnoredAny>(text).is_ok()
}

/// Whether `text` is a number that a [`Number`] would give back with other digits.
fn is_long(text: &str) -> bool {
    if text.len() <= f64::DIGITS as usize && !text.contains(['e', 'E']) || !is_number(text) {
        return false;
    }
    let Ok(number) = text.parse::<Number>() else { return true };
    let is_integer = !text.contains(['.', 'e', 'E']);
    number.is_f64() && (is_integer || significand(text) != significand(&number.to_string()))
}

fn significand(number: &str) -> String {
    let digits = number.chars().take_while(|it| !matches!(it, 'e' | 'E')).filter(char::is_ascii_digit);
    digits.collect::<String>().trim_matches('0').into()
}

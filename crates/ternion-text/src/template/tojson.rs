//! The `tojson` filter as models were trained on it: Python's `json.dumps`, down to the spaces.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, State, Value};

use super::dialect::{invalid, pay_for};
use super::variables::LongNumber;

const MAX_INDENT: usize = 64;

struct Style<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

pub fn tojson(state: &State, value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let option = |name| options.get::<Option<Value>>(name);
    let indent = match option("indent")? {
        Some(text) if text.kind() == ValueKind::String => Some(text.to_string()),
        Some(width) => match usize::try_from(width)? {
            width @ ..=MAX_INDENT => Some(" ".repeat(width)),
            _ => return Err(invalid("the indent is too wide")),
        },
        None => None,
    };
    let (item_separator, key_separator) = match option("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ensure_ascii = ensure_ascii.or(option("ensure_ascii")?).is_some_and(|flag| flag.is_true());
    let sort_keys = option("sort_keys")?.is_some_and(|flag| flag.is_true());
    options.assert_all_used()?;
    Style { state, ensure_ascii, sort_keys, indent, item_separator, key_separator }.value(value, 0)
}

impl Style<'_, '_, '_> {
    fn value(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let kind = value.kind();
        if kind == ValueKind::String {
            Ok(self.string(&value.to_string()))
        } else if kind == ValueKind::Map {
            let mut keys: Vec<Value> = value.try_iter()?.collect();
            if self.sort_keys {
                keys.sort();
            }
            let entry = |key: &Value| {
                pay_for(self.state, self.key_separator.len())?;
                let name = key.as_str().map_or_else(|| scalar(key), |name| Ok(name.to_owned()))?;
                Ok(self.string(&name) + &self.key_separator + &self.value(&value.get_item(key)?, depth + 1)?)
            };
            Ok(format!("{{{}}}", self.join(keys.iter().map(entry).collect::<Result<_, Error>>()?, depth)?))
        } else if matches!(kind, ValueKind::Seq | ValueKind::Iterable) {
            let items = value.try_iter()?.map(|item| self.value(&item, depth + 1));
            Ok(format!("[{}]", self.join(items.collect::<Result<_, _>>()?, depth)?))
        } else {
            scalar(value)
        }
    }

    fn join(&self, items: Vec<String>, depth: usize) -> Result<String, Error> {
        let line = |depth| self.indent.as_ref().map_or(String::new(), |indent| format!("\n{}", indent.repeat(depth)));
        if items.is_empty() {
            return Ok(String::new());
        }
        let separator = format!("{}{}", self.item_separator, line(depth + 1));
        pay_for(self.state, items.len().saturating_mul(separator.len()))?;
        Ok(line(depth + 1) + &items.join(&separator) + &line(depth))
    }

    fn string(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit: u16| match unit {
            ..0x7f => char::from(unit as u8).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape).collect()
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    if value.is_none() {
        Ok("null".into())
    } else if value.kind() == ValueKind::Bool {
        Ok(value.is_true().to_string())
    } else if value.is_integer() || value.downcast_object_ref::<LongNumber>().is_some() {
        Ok(value.to_string())
    } else if value.is_number() {
        Ok(float(value.clone().try_into()?))
    } else {
        Err(invalid(format!("a value of type {} has no JSON form", value.kind())))
    }
}

/// Rust's `Debug` picks the same digits and notation as Python, which also signs and pads the exponent.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text.replace("inf", "Infinity"),
    }
}

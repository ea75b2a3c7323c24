//! Jinja's filters, where MiniJinja's differ or take no fuel.

use minijinja::formatting::FormatStyle;
use minijinja::value::{Kwargs, Rest, ValueOrKwargs, from_args};
use minijinja::{Error, State, Value, filters};

use super::dialect::pay_for;
use super::methods;

pub fn trim(state: &mut State, text: String, characters: Option<Value>) -> Result<Value, Error> {
    methods::call(state, &text.into(), "strip", characters.as_slice())
}

pub fn format(state: &State, pattern: &str, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    methods::format(state, FormatStyle::Printf, pattern, &arguments.into_values())
}

pub fn percent(state: &State, pattern: &str, values: &Value) -> Result<Value, Error> {
    let arguments = if values.is_tuple() { values.try_iter()?.collect() } else { vec![values.clone()] };
    methods::format(state, FormatStyle::Printf, pattern, &arguments)
}

/// A line end at the end of the text stays.
pub fn indent(state: &mut State, text: String, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let arguments = arguments.into_values();
    let (width, first, blank, named): (Option<Value>, Option<bool>, Option<bool>, Kwargs) = from_args(&arguments)?;
    let width = width.or(named.get("width")?).unwrap_or(4.into());
    let [first, blank] = [first.or(named.get("first")?), blank.or(named.get("blank")?)].map(|flag| flag == Some(true));
    named.assert_all_used()?;
    let (unit, count) = match width.as_str() {
        Some(unit) => (unit, 1),
        None => (" ", usize::try_from(width.clone())?),
    };
    let mut lines = Vec::new();
    for line in methods::call(state, &(text + "\n").into(), "splitlines", &[])?.try_iter()? {
        let is_indented = if lines.is_empty() { first } else { blank || line.is_true() };
        let count = if is_indented { count } else { 0 };
        pay_for(state, unit.len().saturating_mul(count))?;
        lines.push(format!("{}{line}", unit.repeat(count)));
    }
    Ok(lines.join("\n"))
}

/// What is no number gives zero.
pub fn int(
    state: &State,
    value: &Value,
    default: Option<Value>,
    base: Option<u32>,
    named: Kwargs,
) -> Result<Value, Error> {
    let default = default.or(named.get("default")?).unwrap_or(0.into());
    filters::int(state, &trimmed(value), Some(default), base, named)
}

pub fn float(state: &State, value: &Value, default: Option<Value>, named: Kwargs) -> Result<Value, Error> {
    let default = default.or(named.get("default")?).unwrap_or(0.0.into());
    filters::float(state, &trimmed(value), Some(default), named)
}

fn trimmed(value: &Value) -> Value {
    value.as_str().map_or_else(|| value.clone(), |text| text.trim().into())
}

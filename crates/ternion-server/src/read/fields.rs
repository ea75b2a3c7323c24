//! Takes a JSON object apart, so that every complaint names its field. A null counts as absent.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};
use ternion_text::json;

use crate::{ApiError, Result};

/// A value, and where in the body it lies.
pub struct Field {
    pub path: String,
    pub value: Value,
}

pub struct Fields {
    /// Empty, or with a dot at its end.
    prefix: String,
    map: Map<String, Value>,
}

impl Fields {
    pub fn of_body(body: Value) -> Result<Self> {
        let Value::Object(mut map) = body else {
            return Err(ApiError::malformed("the request must be a JSON object"));
        };
        // Numbers keep all of their digits on their way into the prompt. The others are computed with.
        const VERBATIM: [&str; 5] = ["tools", "messages", "input", "documents", "chat_template_kwargs"];
        map.iter_mut().filter(|(name, _)| !VERBATIM.contains(&name.as_str())).for_each(|(_, value)| json::round(value));
        Ok(Self { prefix: String::new(), map })
    }

    pub fn take(&mut self, name: &str) -> Option<Field> {
        let value = self.map.swap_remove(name).filter(|value| !value.is_null())?;
        Some(Field { path: format!("{}{name}", self.prefix), value })
    }

    pub fn peek(&self, name: &str) -> &Value {
        self.map.get(name).unwrap_or(&Value::Null)
    }

    /// Lets `edit` change two fields, which are null if they are absent.
    pub fn rewrite<T>(&mut self, names: [&str; 2], edit: impl FnOnce(&mut Value, &mut Value) -> T) -> T {
        let [mut first, mut second] = names.map(|name| self.map.swap_remove(name).unwrap_or_default());
        let result = edit(&mut first, &mut second);
        self.map.extend(names.map(String::from).into_iter().zip([first, second]));
        result
    }

    pub fn require(&mut self, name: &str) -> Result<Field> {
        self.take(name).ok_or_else(|| ApiError::field(format!("{}{name}", self.prefix), "this is required"))
    }

    /// The field as `read` finds it, if it is there.
    pub fn get<T>(&mut self, name: &str, read: impl FnOnce(Field) -> Result<T>) -> Result<Option<T>> {
        self.take(name).map(read).transpose()
    }

    /// A field that has several names. Those that are given must agree.
    pub fn get_any<T: PartialEq>(&mut self, names: &[&str], read: impl Fn(Field) -> Result<T>) -> Result<Option<T>> {
        let mut found: Option<(&str, T)> = None;
        for name in names {
            match (self.get(name, &read)?, &found) {
                (Some(value), Some((other, earlier))) if value != *earlier => {
                    let problem = format!("this is another name for `{other}`, which has a different value");
                    return Err(ApiError::field(format!("{}{name}", self.prefix), problem));
                }
                (value, _) => found = found.or(value.map(|value| (*name, value))),
            }
        }
        Ok(found.map(|(_, value)| value))
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.get(name, Field::boolean)?.unwrap_or(false))
    }

    /// Every field that is left, by name.
    pub fn into_entries(self) -> impl Iterator<Item = (String, Field)> {
        let path = self.prefix.trim_end_matches('.').to_owned();
        self.map.into_iter().map(move |(name, value)| (name, Field { path: path.clone(), value }))
    }
}

impl Field {
    pub fn refuse(&self, problem: impl ToString) -> ApiError {
        ApiError::field(&self.path, problem)
    }

    /// Says what it should have been. Strings may be long, so only their kind is given.
    pub fn expected(&self, what: impl Display) -> ApiError {
        let found = match &self.value {
            Value::String(_) => "a string".into(),
            Value::Array(_) => "a list".into(),
            Value::Object(_) => "an object".into(),
            Value::Null | Value::Bool(_) | Value::Number(_) => self.value.to_string(),
        };
        self.refuse(format!("expected {what}, but got {found}"))
    }

    pub fn boolean(self) -> Result<bool> {
        self.value.as_bool().ok_or_else(|| self.expected("true or false"))
    }

    pub fn string(self) -> Result<String> {
        if let Value::String(text) = self.value { Ok(text) } else { Err(self.expected("a string")) }
    }

    pub fn one_of(self, known: &[&'static str]) -> Result<&'static str> {
        let found = known.iter().find(|&word| self.value == *word);
        found.copied().ok_or_else(|| self.refuse(format!("expected one of {}", known.join(", "))))
    }

    pub fn json_object(self) -> Result<Value> {
        if self.value.is_object() { Ok(self.value) } else { Err(self.expected("an object")) }
    }

    pub fn number(self) -> Result<f32> {
        self.value.as_f64().map(|number| number as f32).ok_or_else(|| self.expected("a number"))
    }

    /// Clients in languages with one kind of number may write 5 as `5.0`.
    pub fn integer(self, range: RangeInclusive<i128>) -> Result<i128> {
        let whole = || self.value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128);
        let integer = self.value.as_number().and_then(|number| number.as_i128()).or_else(whole);
        let expected = || self.expected(format_args!("an integer from {} to {}", range.start(), range.end()));
        integer.filter(|integer| range.contains(integer)).ok_or_else(expected)
    }

    pub fn count(self, range: RangeInclusive<u32>) -> Result<usize> {
        Ok(self.integer((*range.start()).into()..=(*range.end()).into())? as usize)
    }

    pub fn object(self) -> Result<Fields> {
        let Value::Object(map) = self.value else { return Err(self.expected("an object")) };
        Ok(Fields { prefix: self.path + ".", map })
    }

    pub fn list<T>(self, mut read: impl FnMut(Self) -> Result<T>) -> Result<Vec<T>> {
        let Value::Array(items) = self.value else { return Err(self.expected("a list")) };
        let item = |(index, value)| read(Self { path: format!("{}[{index}]", self.path), value });
        items.into_iter().enumerate().map(item).collect()
    }

    /// A list of ids below `vocabulary`.
    pub fn tokens(self, vocabulary: usize) -> Result<Vec<u32>> {
        self.list(|token| Ok(token.count(0..=vocabulary as u32 - 1)? as u32))
    }
}

//! Typed access to the JSON files of a checkpoint, with errors that name the file and the key.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use fancy_regex::{Captures, Regex};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::{Error, Result, file};

/// A JSON object, and where it came from. The typed getters treat a null like an absent key.
#[derive(Clone)]
pub struct Object {
    path: PathBuf,
    /// The keys that lead here from the top of the file, each followed by a dot.
    prefix: String,
    entries: Map<String, Value>,
}

impl Object {
    /// Reads a file that holds one object.
    pub fn read(path: &Path) -> Result<Self> {
        let text = file::read_text(path)?;
        match serde_json::from_str(&text).or_else(|_| serde_json::from_str(&wrap_non_finite(&text))) {
            Ok(Value::Object(entries)) => Ok(Self::new(path, entries)),
            Ok(_) => Err(Error::file(path, "the file must hold a JSON object")),
            Err(error) => Err(Error::file(path, format_args!("this is not valid UTF-8 JSON: {error}"))),
        }
    }

    /// Entries that came from `path` in some other form.
    pub fn new(path: &Path, entries: Map<String, Value>) -> Self {
        Self { path: path.into(), prefix: String::new(), entries }
    }

    /// An object that comes from no file. Errors call it `name`.
    pub fn literal(name: &str, value: &Value) -> Self {
        Self::new(name.as_ref(), Map::new()).with_defaults(value)
    }

    /// Adds the entries of `defaults` whose keys are absent. A null stays a null, as it does in Python.
    pub fn with_defaults(mut self, defaults: &Value) -> Self {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.entries.entry(key).or_insert_with(|| value.clone());
        }
        self
    }

    /// The same, with this value for `key`.
    pub fn with(mut self, key: &str, value: Value) -> Self {
        self.entries.insert(key.into(), value);
        self
    }

    /// `None` if there is no such file.
    pub fn read_optional(path: &Path) -> Result<Option<Self>> {
        file::is_listed(path).then(|| Self::read(path)).transpose()
    }

    /// The file that errors name.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// In the order of the file.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// Whether the key is there at all, even as a null.
    pub fn mentions(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    /// The value, unless it is null.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.entries.get(key).filter(|value| !value.is_null())
    }

    /// `problem` continues a sentence that starts with the key.
    pub fn error(&self, key: &str, problem: impl Display) -> Error {
        Error::file(&self.path, format_args!("`{}{key}` {problem}", self.prefix))
    }

    /// The error for a key that must be there.
    pub fn missing(&self, key: &str) -> Error {
        self.error(key, "is missing")
    }

    /// The value as `convert` reads it. If it declines, the error says what was `expected`.
    pub fn typed<'a, T>(
        &'a self,
        key: &str,
        expected: impl Display,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        convert(value).map(Some).ok_or_else(|| self.error(key, mismatch(expected, value)))
    }

    /// The keys that `T` has fields for. An error of a field's type continues a sentence that starts with its key.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(&self.entries).map_err(|error| match error.path().iter().next() {
            Some(_) => self.error(&error.path().to_string(), error.inner()),
            None => Error::file(&self.path, error.inner()),
        })
    }

    /// Likewise for one key, which is only checked where it applies.
    pub fn field<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.get(key).map(|value| T::deserialize(value).map_err(|error| self.error(key, error))).transpose()
    }

    /// A [`Self::field`] that must be there.
    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.field(key)?.ok_or_else(|| self.missing(key))
    }

    /// The language model's keys, if this is a `config.json`. A model that also sees images nests them.
    pub fn text_part(&self) -> Result<Self> {
        let Some(text) = self.object("text_config")? else { return Ok(self.clone()) };
        Ok(text.with_defaults(&json!({"eos_token_id": self.get("eos_token_id")})))
    }

    /// True or false.
    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    /// Whether the flag is there and true.
    pub fn is_set(&self, key: &str) -> Result<bool> {
        Ok(self.flag(key)? == Some(true))
    }

    /// A string.
    pub fn string(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "a string", Value::as_str)
    }

    /// A list of strings.
    pub fn strings(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.typed(key, "a list of strings", |value| value.as_array()?.iter().map(Value::as_str).collect())
    }

    /// A whole number in `range`.
    pub fn integer(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        self.typed(key, format_args!("a whole number from {} to {}", range.start(), range.end()), |value| {
            usize::try_from(value.as_u64()?).ok().filter(|integer| range.contains(integer))
        })
    }

    /// A whole number from 1 to `most`, which must be there.
    pub fn size(&self, key: &str, most: usize) -> Result<usize> {
        self.integer(key, 1..=most)?.ok_or_else(|| self.missing(key))
    }

    /// A number in `range`.
    pub fn number(&self, key: &str, range: RangeInclusive<f64>) -> Result<Option<f64>> {
        self.typed(key, format_args!("a number from {:?} to {:?}", range.start(), range.end()), |value| {
            value.as_f64().filter(|number| range.contains(number))
        })
    }

    /// A number in `range`, which must be there.
    pub fn required_number(&self, key: &str, range: RangeInclusive<f64>) -> Result<f64> {
        self.number(key, range)?.ok_or_else(|| self.missing(key))
    }

    /// A nested object, whose errors give the whole path of a key.
    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        self.typed(key, "an object", |value| {
            let entries = value.as_object()?.clone();
            Some(Self { path: self.path.clone(), prefix: format!("{}{key}.", self.prefix), entries })
        })
    }
}

/// The end of a sentence that starts with a key, whose value is not as `expected`.
pub fn mismatch(expected: impl Display, found: &Value) -> String {
    let found = found.to_string();
    let ellipsis = if found.chars().count() > 60 { "..." } else { "" };
    format!("must be {expected}, but is {found:.60}{ellipsis}")
}

/// Transformers 4 writes infinities as bare words, which are not JSON. This gives them the spelling of version 5.
fn wrap_non_finite(text: &str) -> String {
    // A string may run to the end of the text, or each quote in an unclosed one would start another scan.
    let string_or_word = Regex::new(r#""(?:[^"\\]|\\.)*"?|(-?Infinity|NaN)"#).expect("the pattern is valid");
    let wrap = |found: &Captures| match found.get(1) {
        Some(word) => format!(r#"{{"__float__":"{}"}}"#, word.as_str()),
        None => found[0].to_owned(),
    };
    string_or_word.replace_all(text, wrap).into_owned()
}

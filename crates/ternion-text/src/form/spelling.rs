//! How a form's calls are written, by a grammar or into a prompt.

use serde_json::{Map, Value};

use crate::{Call, json};

/// Calls are spelled `{opener}{first}{call}{between}{call}{last}`, where each call is
/// `{head}{arguments}{after_arguments}`.
#[derive(Clone, Copy)]
pub struct Spelling {
    pub opener: &'static str,
    pub first: &'static str,
    /// A grammar's lexer never goes back, so if `last` begins like another call, this must reach to where they differ.
    pub between: &'static str,
    pub last: &'static str,
    /// Each has `{name}` for the tool's name, and may have `{number}` for the call's. The first is the usual one.
    pub heads: &'static [&'static str],
    pub syntax: Syntax,
    pub after_arguments: &'static str,
}

/// How arguments are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Syntax {
    #[default]
    Json,
    /// Like JSON, but keys are bare and sorted, and a string is raw text between two of these.
    Delimited(&'static str),
    /// Python's `(a=1, b="text")`.
    Keywords,
    /// Each between tags: a string as raw text, and any other value as JSON.
    Tagged(&'static ParameterTags),
}

/// An argument is spelled `{before_key}a{after_key}1{after_value}`. The other fields are what is read.
#[derive(Debug, PartialEq, Eq)]
pub struct ParameterTags {
    pub before_key: &'static str,
    pub after_key: &'static str,
    pub after_value: &'static str,
    /// Any one of them comes before a key.
    pub key_openers: &'static [&'static str],
    /// All of them come after it.
    pub key_closers: &'static [&'static str],
    /// What begins another call.
    pub call_openers: &'static [&'static str],
    /// What ends this one, from the innermost tag on.
    pub call_closers: &'static [&'static str],
}

impl ParameterTags {
    pub fn value_closer(&self) -> &'static str {
        self.after_value.trim()
    }

    /// Whether a line end on each side of a value is not part of it.
    pub fn pads_values(&self) -> bool {
        self.after_key.ends_with('\n')
    }
}

impl Spelling {
    /// A JSON list of objects that each have a name and arguments.
    pub const fn list(opener: &'static str, last: &'static str) -> Self {
        Self {
            opener,
            first: "[",
            between: ", ",
            last,
            heads: &[r#"{"name": "{name}", "arguments": "#],
            syntax: Syntax::Json,
            after_arguments: "}",
        }
    }

    /// Calls with nothing before, between or after them.
    pub const fn plain(heads: &'static [&'static str], syntax: Syntax) -> Self {
        Self { opener: "", first: "", between: "", last: "", heads, syntax, after_arguments: "" }
    }

    /// The ways to begin a call of the tool `name`, each as the texts around the call's number.
    pub fn heads_of(&self, name: &str) -> Vec<Vec<String>> {
        let parts = |head: &&str| head.split("{number}").map(|part| part.replace("{name}", name)).collect();
        self.heads.iter().map(parts).collect()
    }

    pub fn spell(&self, calls: &[Call]) -> String {
        let spell_one = |(number, call): (usize, &Call)| {
            let head = self.heads_of(&call.name)[0].join(&number.to_string());
            format!("{head}{}{}", self.syntax.spell(&call.arguments), self.after_arguments)
        };
        let calls: Vec<String> = calls.iter().enumerate().map(spell_one).collect();
        format!("{}{}{}{}", self.opener, self.first, calls.join(self.between), self.last)
    }
}

impl Syntax {
    fn spell(self, arguments: &Value) -> String {
        let members = arguments.as_object().into_iter().flat_map(Map::iter);
        match self {
            Self::Json => json::to_string(arguments),
            Self::Delimited(quote) => delimited(arguments, quote),
            Self::Keywords => {
                let members: Vec<String> = members.map(|(key, value)| format!("{key}={}", python(value))).collect();
                format!("({})", members.join(", "))
            }
            Self::Tagged(tags) => {
                let spell_one = |(key, value): (&String, &Value)| {
                    let text = value.as_str().map_or_else(|| json::to_string(value), String::from);
                    format!("{}{key}{}{text}{}", tags.before_key, tags.after_key, tags.after_value)
                };
                members.map(spell_one).collect()
            }
        }
    }
}

fn delimited(value: &Value, quote: &str) -> String {
    match value {
        Value::String(text) => format!("{quote}{text}{quote}"),
        Value::Array(items) => {
            let items: Vec<String> = items.iter().map(|item| delimited(item, quote)).collect();
            format!("[{}]", items.join(","))
        }
        Value::Object(members) if json::digits(value).is_none() => {
            let members: Vec<String> =
                members.iter().map(|(key, it)| format!("{key}:{}", delimited(it, quote))).collect();
            format!("{{{}}}", members.join(","))
        }
        Value::Null | Value::Bool(_) | Value::Number(_) | Value::Object(_) => json::to_string(value),
    }
}

fn python(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Array(items) => format!("[{}]", items.iter().map(python).collect::<Vec<_>>().join(", ")),
        Value::Object(members) if json::digits(value).is_none() => {
            let spell_one =
                |(key, value): (&String, &Value)| format!("{}: {}", Value::from(key.as_str()), python(value));
            format!("{{{}}}", members.iter().map(spell_one).collect::<Vec<_>>().join(", "))
        }
        Value::Number(_) | Value::String(_) | Value::Object(_) => json::to_string(value),
    }
}

/// Whether a key with no quotes can have `character`.
pub fn is_in_bare_key(character: char) -> bool {
    !"<>\"'=:,()[]{}\n".contains(character)
}

/// Whether `key` is read back as it is, if it is written with no quotes.
pub fn is_bare_key(key: &str) -> bool {
    !key.is_empty() && key.trim() == key && key.chars().all(is_in_bare_key)
}

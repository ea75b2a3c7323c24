//! The types that a tool's schema gives the values of its arguments.

use serde_json::Value;

use crate::json;

/// The schemas that are looked at for one value. References may go in circles, and choices multiply.
const MAX_VISITS: usize = 256;

/// A step from a value to one inside it.
#[derive(Clone, Debug)]
pub enum PathSegment {
    Key(String),
    Index(usize),
}

/// A set of JSON's types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Types(u8);

impl Types {
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(2);
    pub const INTEGER: Self = Self(4);
    /// A number that is written with a point or an exponent.
    pub const FRACTION: Self = Self(8);
    pub const STRING: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const ANY: Self = Self(127);

    /// Those that `schema` allows at `path`: any, if it does not say.
    pub fn at(schema: &Value, path: &[PathSegment]) -> Self {
        Search { root: schema, visits: 0 }.types(schema, path).filter(|types| types.0 != 0).unwrap_or(Self::ANY)
    }

    /// The type of a value in JSON's syntax.
    pub fn of_json(json: &str) -> Self {
        match json.as_bytes().first() {
            Some(b'n') => Self::NULL,
            Some(b't' | b'f') => Self::BOOLEAN,
            Some(b'"') => Self::STRING,
            Some(b'[') => Self::ARRAY,
            Some(b'{') => Self::OBJECT,
            _ if json.contains(['.', 'e', 'E']) => Self::FRACTION,
            _ => Self::INTEGER,
        }
    }

    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// Whether some kind of number is among them.
    pub fn has_numbers(self) -> bool {
        self.has(Self::INTEGER.or(Self::FRACTION))
    }

    fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// Tools that were written for Python's or Google's clients use the other names.
    fn named(name: &Value) -> Self {
        match &*name.as_str().unwrap_or_default().to_ascii_lowercase() {
            "null" => Self::NULL,
            "boolean" | "bool" => Self::BOOLEAN,
            "integer" | "int" => Self::INTEGER,
            "number" | "float" => Self::INTEGER.or(Self::FRACTION),
            "string" | "str" => Self::STRING,
            "array" | "list" | "tuple" => Self::ARRAY,
            "object" | "dict" => Self::OBJECT,
            _ => Self::ANY,
        }
    }

    fn of_value(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if number.is_f64() => Self::INTEGER.or(Self::FRACTION),
            Value::Number(_) => Self::INTEGER,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => json::digits(value).map_or(Self::OBJECT, Self::of_json),
        }
    }
}

struct Search<'a> {
    root: &'a Value,
    visits: usize,
}

impl<'a> Search<'a> {
    /// `None` if `schema` says nothing of the value at `path`.
    fn types(&mut self, schema: &'a Value, path: &[PathSegment]) -> Option<Types> {
        if !schema.is_object() {
            return None;
        }
        self.visits += 1;
        if self.visits > MAX_VISITS {
            return Some(Types::ANY);
        }
        let mut all = vec![match path.split_first() {
            None => own_types(schema),
            Some((step, rest)) => self.types(inner(schema, step), rest),
        }];
        let target = schema["$ref"].as_str().and_then(|target| self.root.pointer(target.strip_prefix('#')?));
        all.extend(target.into_iter().chain(listed(schema, "allOf")).map(|other| self.types(other, path)));
        for keyword in ["anyOf", "oneOf"] {
            // A choice with no type may be anything, but one without the property is not the one that was chosen.
            let silent = path.is_empty().then_some(Types::ANY);
            all.push(
                listed(schema, keyword).filter_map(|choice| self.types(choice, path).or(silent)).reduce(Types::or),
            );
        }
        let types = all.into_iter().flatten().reduce(Types::and)?;
        Some(if path.is_empty() && schema["nullable"] == true { types.or(Types::NULL) } else { types })
    }
}

fn own_types(schema: &Value) -> Option<Types> {
    let names = listed(schema, "type").chain(schema.get("type").filter(|name| name.is_string()));
    let values = || listed(schema, "enum").chain(schema.get("const")).map(Types::of_value).reduce(Types::or);
    let implied = || schema.get("properties").map(|_| Types::OBJECT).or(schema.get("items").map(|_| Types::ARRAY));
    let is_short = schema["enum"].get(MAX_VISITS).is_none();
    names.map(Types::named).reduce(Types::or).or_else(|| values().filter(|_| is_short)).or_else(implied)
}

fn inner<'a>(schema: &'a Value, step: &PathSegment) -> &'a Value {
    let found = match step {
        PathSegment::Key(key) => {
            let others = schema.get("additionalProperties").filter(|_| schema.get("patternProperties").is_none());
            schema["properties"].get(key).or(others)
        }
        PathSegment::Index(index) => {
            schema["prefixItems"].get(index).or(schema["items"].get(index)).or(schema.get("items"))
        }
    };
    found.unwrap_or(&Value::Null)
}

/// The entries of a keyword's list, and one more than can be visited at most.
fn listed<'a>(schema: &'a Value, keyword: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    schema[keyword].as_array().into_iter().flatten().take(MAX_VISITS + 1)
}

//! From a JSON Schema, of any draft from the fourth on, to a term.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::references::References;
use super::term::{Id, Keyword, Members, Name, Size, Term, Terms, Type};
use super::{evaluation, formats, mistakes, number};
use crate::grammar::cfg::too_large;
use crate::grammar::meter::{Fault, Outcome, attempt};
use crate::grammar::pattern::{Pattern, Patterns};

/// Each pair of them is compared.
const MAX_PATTERN_PROPERTIES: usize = 128;
const MAX_ONE_OF: usize = 1_024;
/// Each is a rule of its own, and a grammar cannot have many more.
const MAX_PREFIX_ITEMS: usize = 50_000;

type Schema = Map<String, Value>;

pub trait Keywords {
    /// Serializers write `null` for a keyword that is not set.
    fn given(&self, keyword: &str) -> Option<&Value>;
}

impl Keywords for Schema {
    fn given(&self, keyword: &str) -> Option<&Value> {
        self.get(keyword).filter(|content| !content.is_null())
    }
}

impl Keywords for Value {
    fn given(&self, keyword: &str) -> Option<&Value> {
        self.as_object()?.given(keyword)
    }
}

/// An empty list of properties at the root of `is_arguments` means that there are none.
pub fn read(root: &Value, is_arguments: bool, terms: &mut Terms, patterns: &mut Patterns<'_>) -> Outcome<Id> {
    let mut reader = Reader {
        terms,
        patterns,
        references: References::new(root),
        targets: HashMap::new(),
        unread: Vec::new(),
        regexes: HashMap::new(),
        overlapping: HashSet::new(),
        has_seals: root.to_string().contains("\"unevaluatedProperties\""),
    };
    let mut parts = vec![reader.schema(root)?];
    while let Some((place, target)) = reader.unread.pop() {
        reader.terms.targets[place] = reader.schema(target)?;
    }
    if evaluation::is_misjudged(reader.terms, parts[0], &reader.overlapping, reader.patterns.meter)? {
        parts.push(terms.gap(None, "unevaluatedProperties", "it would have to be ruled out beside an `anyOf`"));
    }
    if is_arguments {
        let list = terms.add_members(Members { is_list: root.given("properties").is_some(), ..Members::default() });
        parts.splice(..0, [terms.add(Term::Types(vec![Type::Object])), terms.add(Term::Members(list))]);
    }
    Ok(terms.all(parts))
}

struct Reader<'a, 'meter> {
    terms: &'a mut Terms,
    patterns: &'a mut Patterns<'meter>,
    references: References<'a>,
    /// The place in [`Terms::targets`] of each schema that was referred to, by its address.
    targets: HashMap<*const Value, usize>,
    unread: Vec<(usize, &'a Value)>,
    /// By their source, and whether they search.
    regexes: HashMap<(String, bool), Pattern>,
    /// The terms of `anyOf`, more than one of whose choices may hold.
    overlapping: HashSet<Id>,
    /// Whether the document may have `unevaluatedProperties`.
    has_seals: bool,
}

impl Reader<'_, '_> {
    fn schema(&mut self, value: &Value) -> Outcome<Id> {
        self.patterns.check_limits()?;
        let schema = match value {
            Value::Object(schema) => schema,
            Value::Bool(fits) => return Ok(if *fits { Id::ANY } else { Id::NEVER }),
            Value::Null | Value::Number(_) | Value::String(_) | Value::Array(_) => {
                return Err(Fault::Invalid(format!("a JSON Schema is an object, not {:.60}", value.to_string())));
            }
        };
        if let Some(reason) = mistakes::sketch(schema) {
            return Ok(self.terms.gap(None, "properties", &reason));
        }
        // The type goes first, since it leaves the least for the others to work on.
        let mut parts = vec![self.types(schema)?, self.bounds(schema)?, self.sizes(schema)?, self.items(schema)?];
        let first_of_members = schema.keys().find(|key| *key == "properties" || *key == "patternProperties");
        for (key, content) in schema {
            if key == first_of_members.map_or("additionalProperties", |first| first) {
                parts.push(self.members(schema)?);
            }
            if !content.is_null() || key == "const" {
                parts.push(self.keyword(key, content, value)?);
            }
        }
        let whole = self.terms.all(parts);
        let Some(others) = schema.given("unevaluatedProperties") else { return Ok(whole) };
        let others = self.schema(others)?;
        Ok(self.terms.add(Term::Sealed(whole, others)))
    }

    fn schemas(&mut self, keyword: &str, list: &Value) -> Outcome<Vec<Id>> {
        list.as_array().ok_or_else(|| must_be(keyword, "an array"))?.iter().map(|it| self.schema(it)).collect()
    }

    fn any_of(&mut self, choices: Vec<Id>) -> Id {
        // One that always holds is kept whole, since its other choices still evaluate properties.
        let id = match choices.contains(&Id::ANY) && self.has_seals {
            true => self.terms.add(Term::AnyOf(choices)),
            false => self.terms.any_of(choices),
        };
        self.overlapping.extend(matches!(*self.terms.get(id), Term::AnyOf(_)).then_some(id));
        id
    }

    fn schema_or_any(&mut self, value: Option<&Value>) -> Outcome<Id> {
        value.map_or(Ok(Id::ANY), |value| self.schema(value))
    }

    /// The term for one key of `schema`, unless that is read together with others.
    fn keyword(&mut self, key: &str, content: &Value, schema: &Value) -> Outcome<Id> {
        let text = || content.as_str().ok_or_else(|| must_be(key, "a string"));
        Ok(match key {
            "$ref" => self.reference(text()?, schema)?,
            "const" => self.one_of_values(std::slice::from_ref(content))?,
            "enum" => self.one_of_values(content.as_array().ok_or_else(|| must_be(key, "an array"))?)?,
            "allOf" => {
                let parts = self.schemas(key, content)?;
                self.terms.all(parts)
            }
            "anyOf" => {
                let choices = self.schemas(key, content)?;
                self.any_of(choices)
            }
            "oneOf" => self.one_of(content)?,
            "not" => {
                let denied = self.schema(content)?;
                self.terms.not("not", denied)
            }
            "if" => self.condition(content, schema)?,
            "dependencies" => self.dependencies("dependencies", content)?,
            "dependentRequired" => self.dependencies("dependentRequired", content)?,
            "dependentSchemas" => self.dependencies("dependentSchemas", content)?,
            // The third draft had it on the property itself, and it is still seen there.
            "required" if content.is_boolean() => Id::ANY,
            "required" => self.required(key, content)?,
            "propertyNames" => {
                let names = self.schema(content)?;
                self.terms.add(Term::Names(names))
            }
            "uniqueItems" if *content == true => self.terms.add(Term::Unique),
            "contains" => self.contains(content, schema)?,
            "pattern" => {
                let pattern = self.regex(text()?, true);
                self.matches(Type::String, "pattern", pattern)?
            }
            "format" => match content.as_str().and_then(formats::regex) {
                Some(regex) => {
                    let pattern = self.regex(&regex, false);
                    self.matches(Type::String, "format", pattern)?
                }
                None => Id::ANY,
            },
            "multipleOf" => {
                let pattern = number::multiples(self.patterns, &decimal(key, content)?);
                self.matches(Type::Number, "multipleOf", pattern)?
            }
            "$dynamicRef" => self.terms.gap(None, "$dynamicRef", "it is not supported"),
            "$recursiveRef" => self.terms.gap(None, "$recursiveRef", "it is not supported"),
            _ => Id::ANY,
        })
    }

    fn regex(&mut self, source: &str, is_search: bool) -> Outcome<Pattern> {
        let key = (source.to_owned(), is_search);
        if let Some(&pattern) = self.regexes.get(&key) {
            return Ok(pattern);
        }
        let pattern = if is_search { self.patterns.search(source) } else { self.patterns.regex(source) }?;
        self.patterns.is_void(pattern)?;
        self.regexes.insert(key, pattern);
        Ok(pattern)
    }

    fn matches(&mut self, about: Type, keyword: Keyword, pattern: Outcome<Pattern>) -> Outcome<Id> {
        Ok(match attempt(pattern)? {
            Ok(pattern) => self.terms.add(Term::Matches(about, pattern)),
            Err(reason) => self.terms.gap(Some(about), keyword, &reason),
        })
    }

    fn reference(&mut self, reference: &str, from: &Value) -> Outcome<Id> {
        let Some(target) = self.references.resolve(reference, from) else {
            let reason = format!("`{reference:.100}` is not in the schema");
            if reference.starts_with('#') {
                return Err(Fault::Invalid(format!("the `$ref` {reason}")));
            }
            return Ok(self.terms.gap(None, "$ref", &reason));
        };
        let place = *self.targets.entry(target).or_insert_with(|| {
            self.unread.push((self.terms.targets.len(), target));
            self.terms.targets.push(Id::ANY);
            self.terms.targets.len() - 1
        });
        Ok(self.terms.add(Term::Ref(place)))
    }

    fn types(&mut self, schema: &Schema) -> Outcome<Id> {
        let Some(listed) = schema.given("type") else { return Ok(Id::ANY) };
        let names = listed.as_array().map_or(std::slice::from_ref(listed), |names| names);
        let mut types = Vec::new();
        for name in names {
            types.push(match name.as_str() {
                Some("null") => Type::Null,
                Some("boolean") => Type::Boolean,
                Some("number" | "integer") => Type::Number,
                Some("string") => Type::String,
                Some("array") => Type::Array,
                Some("object") => Type::Object,
                Some("any") => return Ok(Id::ANY),
                Some(_) | None => return Err(Fault::Invalid(format!("{:.60} is no type", name.to_string()))),
            });
        }
        // OpenAPI 3.0's way to say it.
        types.extend(schema.given("nullable").filter(|flag| **flag == true).map(|_| Type::Null));
        let mut parts = vec![self.terms.add(Term::Types(types))];
        if names.contains(&"integer".into()) && !names.contains(&"number".into()) {
            let whole = self.regex(number::WHOLE, false)?;
            parts.push(self.terms.add(Term::Matches(Type::Number, whole)));
        }
        Ok(self.terms.all(parts))
    }

    fn bounds(&mut self, schema: &Schema) -> Outcome<Id> {
        let mut parts = Vec::new();
        for (inclusive, exclusive) in [("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")] {
            for keyword in [inclusive, exclusive] {
                // In the fourth draft, the exclusive one is a flag on the other.
                let Some(bound) = schema.given(keyword).filter(|bound| !bound.is_boolean()) else { continue };
                let is_exclusive = keyword == exclusive || schema.given(exclusive) == Some(&true.into());
                let within = if inclusive == "minimum" { number::at_least } else { number::at_most };
                let pattern = within(self.patterns, &decimal(keyword, bound)?, is_exclusive)?;
                parts.push(self.terms.add(Term::Matches(Type::Number, pattern)));
            }
        }
        Ok(self.terms.all(parts))
    }

    fn sizes(&mut self, schema: &Schema) -> Outcome<Id> {
        let mut parts = Vec::new();
        for (about, min, max) in [
            (Type::String, "minLength", "maxLength"),
            (Type::Array, "minItems", "maxItems"),
            (Type::Object, "minProperties", "maxProperties"),
        ] {
            // No answer is anywhere near this long.
            let max = count(max, schema.given(max))?.filter(|&max| max < i32::MAX as u32);
            let size = Size { min: count(min, schema.given(min))?.unwrap_or(0), max };
            parts.extend((size != Size::default()).then(|| self.terms.add(Term::Size(about, size))));
        }
        Ok(self.terms.all(parts))
    }

    fn items(&mut self, schema: &Schema) -> Outcome<Id> {
        let (first, mut rest) = match schema.given("items") {
            Some(tuple @ Value::Array(_)) => (Some(tuple), schema.given("additionalItems")),
            items => (schema.given("prefixItems"), items),
        };
        let mut gap = Id::ANY;
        if let Some(unevaluated) = schema.given("unevaluatedItems").filter(|it| rest.is_none() && **it != true) {
            match ["$ref", "allOf", "anyOf", "oneOf", "if", "contains"].iter().any(|key| schema.contains_key(*key)) {
                true => gap = self.terms.gap(Some(Type::Array), "unevaluatedItems", "other schemas evaluate items"),
                false => rest = Some(unevaluated),
            }
        }
        let first = first.map_or(Ok(Vec::new()), |first| self.schemas("prefixItems", first))?;
        if first.len() > MAX_PREFIX_ITEMS {
            return Err(too_large());
        }
        let rest = self.schema_or_any(rest)?;
        let items = if first.is_empty() && rest == Id::ANY { rest } else { self.terms.add(Term::Items(first, rest)) };
        Ok(self.terms.all([items, gap]))
    }

    fn contains(&mut self, content: &Value, schema: &Value) -> Outcome<Id> {
        let item = self.schema(content)?;
        let mut parts = Vec::new();
        match count("minContains", schema.given("minContains"))?.unwrap_or(1) {
            0 => {}
            min => {
                parts.push(self.terms.add(Term::Contains(item)));
                parts.extend((min > 1).then(|| self.terms.gap(Some(Type::Array), "minContains", "it is over 1")));
            }
        }
        if schema.given("maxContains").is_some() {
            parts.push(self.terms.gap(Some(Type::Array), "maxContains", "it is not supported"));
        }
        Ok(self.terms.all(parts))
    }

    fn members(&mut self, schema: &Schema) -> Outcome<Id> {
        let entries = |keyword| schema.given(keyword).map_or(Ok(Vec::new()), |content| entries_of(keyword, content));
        let mut properties = Vec::new();
        for (name, value) in entries("properties")? {
            properties.push((Name::from(&**name), self.schema(value)?));
        }
        let mut members = Members { is_list: !properties.is_empty(), ..Members::of(properties) };
        members.additional = schema.given("additionalProperties").map(|it| self.schema(it)).transpose()?;
        let sources = entries("patternProperties")?;
        let mut failure = None;
        if sources.len() > MAX_PATTERN_PROPERTIES {
            failure = Some(format!("an object has more than {MAX_PATTERN_PROPERTIES} of them"));
        } else {
            for (source, value) in sources {
                match attempt(self.regex(source, true))? {
                    Ok(pattern) => members.patterns.push((pattern, self.schema(value)?)),
                    Err(reason) => failure = Some(reason),
                }
            }
        }
        // Without all the patterns, nobody knows which properties are additional.
        let gap = failure.map_or(Id::ANY, |reason| {
            members.additional = Some(Id::ANY);
            self.terms.gap(Some(Type::Object), "patternProperties", &reason)
        });
        let members = self.terms.add_members(members);
        let members = self.terms.add(Term::Members(members));
        Ok(self.terms.all([members, gap]))
    }

    fn required(&mut self, keyword: &str, names: &Value) -> Outcome<Id> {
        let malformed = || must_be(keyword, "an array of strings");
        let mut parts = Vec::new();
        for name in names.as_array().ok_or_else(malformed)? {
            parts.push(self.terms.add(Term::Required(name.as_str().ok_or_else(malformed)?.into())));
        }
        Ok(self.terms.all(parts))
    }

    /// For each property: it is absent, or it is there and what depends on it holds.
    fn dependencies(&mut self, keyword: Keyword, content: &Value) -> Outcome<Id> {
        let mut parts = Vec::new();
        for (name, dependent) in entries_of(keyword, content)? {
            let name = Name::from(&**name);
            if let Some(needed) = dependent.as_array() {
                for needed in needed {
                    let needed = needed.as_str().ok_or_else(|| must_be(keyword, "lists of strings"))?;
                    parts.push(self.terms.add(Term::Needs(keyword, name.clone(), needed.into())));
                }
                continue;
            }
            let dependent = self.schema(dependent)?;
            if dependent != Id::ANY {
                let is_object = self.terms.add(Term::Types(vec![Type::Object]));
                let present = [is_object, self.terms.add(Term::Required(name.clone())), dependent];
                let cases = [self.terms.property(&name, Id::NEVER), self.terms.all(present)];
                let cases = self.terms.any_of(cases);
                parts.push(self.terms.add(Term::Cases(keyword, cases)));
            }
        }
        Ok(self.terms.all(parts))
    }

    fn condition(&mut self, condition: &Value, schema: &Value) -> Outcome<Id> {
        let condition = self.schema(condition)?;
        let then = self.schema_or_any(schema.given("then"))?;
        let otherwise = self.schema_or_any(schema.given("else"))?;
        if [then, otherwise] == [Id::ANY; 2] {
            return Ok(self.any_of(vec![condition, Id::ANY]));
        }
        let fails = self.terms.not("if", condition);
        let cases = [self.terms.all([condition, then]), self.terms.all([fails, otherwise])];
        let cases = self.terms.any_of(cases);
        Ok(self.terms.add(Term::Cases("if", cases)))
    }

    fn one_of(&mut self, content: &Value) -> Outcome<Id> {
        let choices = self.schemas("oneOf", content)?;
        if choices.len() > MAX_ONE_OF {
            let gap = self.terms.gap(None, "oneOf", &format!("it has more than {MAX_ONE_OF} choices"));
            let any = self.terms.any_of(choices);
            return Ok(self.terms.all([any, gap]));
        }
        let mut exclusive = Vec::new();
        for (at, &choice) in choices.iter().enumerate() {
            self.patterns.check_limits()?;
            let others = self.terms.any_of([&choices[..at], &choices[at + 1..]].concat());
            let no_other = self.terms.not("oneOf", others);
            exclusive.push(self.terms.all([choice, no_other]));
        }
        Ok(self.terms.any_of(exclusive))
    }

    fn one_of_values(&mut self, values: &[Value]) -> Outcome<Id> {
        let mut literals = Vec::new();
        let mut choices = Vec::new();
        for value in values {
            match value {
                Value::Null => literals.push((Type::Null, "null".into())),
                Value::Bool(flag) => literals.push((Type::Boolean, flag.to_string().into())),
                Value::Number(_) => literals.push((Type::Number, decimal("const", value)?.into())),
                Value::String(text) => literals.push((Type::String, Name::from(&**text))),
                Value::Array(items) => {
                    let exact = |item| self.one_of_values(std::slice::from_ref(item));
                    let items = items.iter().map(exact).collect::<Outcome<Vec<_>>>()?;
                    let size = Size { min: items.len() as u32, max: Some(items.len() as u32) };
                    let parts =
                        [Term::Types(vec![Type::Array]), Term::Size(Type::Array, size), Term::Items(items, Id::ANY)];
                    let parts = parts.map(|part| self.terms.add(part));
                    choices.push(self.terms.all(parts));
                }
                Value::Object(entries) => choices.push(self.exact_object(entries)?),
            }
        }
        literals.sort();
        literals.dedup();
        choices.extend((!literals.is_empty()).then(|| self.terms.add(Term::Literals(literals))));
        Ok(self.terms.any_of(choices))
    }

    fn exact_object(&mut self, entries: &Schema) -> Outcome<Id> {
        let mut parts = vec![self.terms.add(Term::Types(vec![Type::Object]))];
        let mut properties = Vec::new();
        for (name, value) in entries {
            properties.push((Name::from(&**name), self.one_of_values(std::slice::from_ref(value))?));
            parts.push(self.terms.add(Term::Required(Name::from(&**name))));
        }
        let members = self.terms.add_members(Members { additional: Some(Id::NEVER), ..Members::of(properties) });
        parts.push(self.terms.add(Term::Members(members)));
        Ok(self.terms.all(parts))
    }
}

fn must_be(keyword: &str, what: &str) -> Fault {
    Fault::Invalid(format!("`{keyword}` must be {what}"))
}

/// PHP and Lua write an empty object as `[]`.
fn entries_of<'a>(keyword: &str, content: &'a Value) -> Outcome<Vec<(&'a String, &'a Value)>> {
    if content.as_array().is_some_and(Vec::is_empty) {
        return Ok(Vec::new());
    }
    Ok(content.as_object().ok_or_else(|| must_be(keyword, "an object"))?.iter().collect())
}

fn decimal(keyword: &str, value: &Value) -> Outcome<String> {
    value.as_number().and_then(number::decimal).ok_or_else(|| must_be(keyword, "a number"))
}

fn count(keyword: &str, value: Option<&Value>) -> Outcome<Option<u32>> {
    let whole = |value: &Value| value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
    let count = value.map(|value| whole(value).ok_or_else(|| must_be(keyword, "a whole number that is not negative")));
    Ok(count.transpose()?.map(|count| count.min(i32::MAX.into()) as u32))
}

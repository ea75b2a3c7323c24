//! Turns arguments such as `<parameter=a>1</parameter>` into JSON as they stream. Values are raw text, so the schema
//! gives their types.

use std::mem::{replace, take};

use serde_json::Value;

use super::Malformed;
use super::escape::{escape, quoted};
use super::transcode::spelled;
use super::types::{PathSegment, Types};
use crate::form::ParameterTags;
use crate::form::parser::{MAX_SYNTAX_BYTES, Miss, Parsed, Parser};

/// A boolean or null is no longer, with the white space around it.
const MAX_LITERAL_BYTES: usize = 16;

/// Reads what follows a tool's name.
#[derive(Clone, Debug)]
pub struct Parameters {
    tags: &'static ParameterTags,
    /// What may be a tag. Once the parameters are done, it is all that follows them.
    pub held: String,
    pub is_done: bool,
    has_members: bool,
    current: Option<Parameter>,
}

#[derive(Clone, Debug)]
struct Parameter {
    key: String,
    types: Types,
    has_begun: bool,
    /// The value, while it may be other than a string. A string is given out as it comes.
    undecided: Option<String>,
    /// Its first character that is not white space.
    first: Option<char>,
}

impl Parameters {
    pub fn new(tags: &'static ParameterTags) -> Self {
        Self { tags, held: String::new(), is_done: false, has_members: false, current: None }
    }

    /// Adds to `json` what `character` settles, or with none, the end of the answer.
    pub fn push(&mut self, character: Option<char>, schema: &Value, json: &mut String) -> Result<(), Malformed> {
        self.held.extend(character);
        while !self.is_done {
            let mut parser = Parser { text: &self.held, is_last: character.is_none() };
            let may_wait = character.is_some() && self.held.len() < MAX_SYNTAX_BYTES;
            let found = match self.current {
                Some(_) => end_of_value(&mut parser, self.tags, schema).map(|()| None),
                None => next_key(&mut parser, self.tags),
            };
            let length = self.held.len() - parser.text.len();
            match found {
                Ok(key) => {
                    self.held.drain(..length);
                    self.pass_tag(key, schema, json);
                }
                Err(Miss::Unfinished) if may_wait => break,
                Err(_) if self.current.is_none() || self.held.is_empty() => return Err(Malformed),
                Err(_) => {
                    let character = self.held.remove(0);
                    self.push_in_value(character, json);
                }
            }
        }
        Ok(())
    }

    fn pass_tag(&mut self, key: Option<String>, schema: &Value, json: &mut String) {
        if let Some(parameter) = self.current.take() {
            self.end_value(parameter, schema, json);
        } else if let Some(key) = key {
            let types = Types::at(schema, &[PathSegment::Key(key.clone())]);
            self.current =
                Some(Parameter { key, types, has_begun: false, undecided: Some(String::new()), first: None });
        } else {
            *json += if self.has_members { "}" } else { "{}" };
            self.is_done = true;
        }
    }

    fn push_in_value(&mut self, character: char, json: &mut String) {
        let Some(parameter) = &mut self.current else { return };
        if !replace(&mut parameter.has_begun, true) && character == '\n' && self.tags.pads_values() {
            return;
        }
        let Some(text) = &mut parameter.undecided else { return escape(character.encode_utf8(&mut [0; 4]), json) };
        text.push(character);
        parameter.first = parameter.first.or(Some(character).filter(|it| !it.is_whitespace()));
        let may_be_other = match parameter.first {
            _ if parameter.types == Types::STRING => false,
            _ if !parameter.types.has(Types::STRING) => true,
            Some('[') => parameter.types.has(Types::ARRAY),
            Some('{') => parameter.types.has(Types::OBJECT),
            Some('-' | '0'..='9') => character.is_whitespace() || "0123456789+-.eE".contains(character),
            Some(_) | None => text.len() <= MAX_LITERAL_BYTES,
        };
        if !may_be_other {
            begin_member(&parameter.key, &mut self.has_members, json);
            json.push('"');
            escape(&take(text), json);
            parameter.undecided = None;
        }
    }

    fn end_value(&mut self, Parameter { key, types, undecided, .. }: Parameter, schema: &Value, json: &mut String) {
        let Some(text) = undecided else { return json.push('"') };
        let takes_strings = types.has(Types::STRING);
        // Models leave a tag empty to leave the parameter out.
        if !takes_strings && text.trim().is_empty() && !types.has(Types::NULL) {
            return;
        }
        begin_member(&key, &mut self.has_members, json);
        let text = if !takes_strings && text.trim().is_empty() { "null" } else { &text };
        let spelled = spelled(text, types, schema, &[PathSegment::Key(key)]);
        *json += &spelled.filter(|it| !takes_strings || types.has(Types::of_json(it))).unwrap_or_else(|| quoted(text));
    }
}

fn begin_member(key: &str, has_members: &mut bool, json: &mut String) {
    json.push(if *has_members { ',' } else { '{' });
    *has_members = true;
    *json += &(quoted(key) + ":");
}

/// Passes a parameter's opening tags, or finds the end of the call and leaves it.
fn next_key(parser: &mut Parser<'_>, tags: &ParameterTags) -> Parsed<Option<String>> {
    if parser.skip_any(tags.key_openers)?.is_none() {
        let is_end = parser.is_at_end()? || { *parser }.skip_any(tags.call_closers)?.is_some();
        return if is_end { Ok(None) } else { Err(Miss::Prose) };
    }
    let key;
    (key, parser.text) = parser.text.split_at(parser.text.find(['>', '<', '\n']).ok_or(Miss::Unfinished)?);
    tags.key_closers.iter().try_for_each(|closer| parser.expect(closer))?;
    Ok(Some(key.trim().trim_matches(['"', '\'']).into()))
}

/// Passes the end of a value. A value may hold the closing tag itself, or lack it before another of the schema's
/// parameters and before the end of the call.
fn end_of_value(parser: &mut Parser<'_>, tags: &ParameterTags, schema: &Value) -> Parsed<()> {
    let starts_line = tags.pads_values() && parser.text.starts_with('\n');
    parser.text = &parser.text[usize::from(starts_line)..];
    if !parser.text.is_empty() && !parser.text.starts_with('<') {
        return Err(Miss::Prose);
    }
    let is_closed = parser.skip(tags.value_closer())?;
    let mut after = *parser;
    let is_end = if is_closed {
        after.skip_any(tags.key_openers)?.is_some()
            || after.skip_any(tags.call_closers)?.is_some()
            || after.is_at_end()?
    } else if let Some(closer) = after.skip_any(tags.call_closers)? {
        let outer = tags.call_closers.split(|&tag| tag == closer).next_back().unwrap_or_default();
        after.skip_any(outer)?.is_some() || after.skip_any(tags.call_openers)?.is_some() || after.is_at_end()?
    } else {
        starts_line && next_key(&mut after, tags)?.is_some_and(|key| schema["properties"].get(key).is_some())
    };
    if is_end { Ok(()) } else { Err(Miss::Prose) }
}

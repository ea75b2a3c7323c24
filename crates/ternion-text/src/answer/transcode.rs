//! Turns JSON as models write it into valid, compact JSON, a character at a time.
//!
//! It mends what has one meaning: Python's literals, bare keys, a comma too many or too few, raw line ends, unknown
//! escapes, quotes that come in pairs inside a string, and a value that is not of its schema's type but spells one that
//! is. Numbers are copied as they were written. What has been given out is always the beginning of valid JSON.
//!
//! Python's keyword arguments and Gemma's arguments differ from JSON only in their signs, so they are read here too.

use std::mem::{replace, take};

use serde_json::Value;

use super::Malformed;
use super::delimited::Requoter;
use super::escape::{Unescaper, escape, quoted};
use super::types::{PathSegment, Types};
use crate::form::{Syntax, is_in_bare_key};
use crate::json::is_number;

/// Common parsers of JSON stop at 128.
const MAX_DEPTH: usize = 120;

/// Reads one object or list.
#[derive(Clone, Debug, Default)]
pub struct Transcoder {
    syntax: Syntax,
    requoter: Requoter,
    state: State,
    /// From the root of the arguments to the value that is being read.
    path: Vec<PathSegment>,
    /// The bracket that ends each open container.
    closers: Vec<char>,
    /// The comma and the key before a value, which are given out once the value proves to be one.
    lead: String,
}

#[derive(Clone, Debug, Default)]
enum State {
    #[default]
    Value,
    Key,
    BareKey(String),
    Colon,
    /// A number or a literal.
    Word(String),
    String(Quoted),
    AfterValue,
    Done,
}

#[derive(Clone, Debug)]
struct Quoted {
    quote: char,
    role: Role,
    unescaper: Unescaper,
    /// What has not been given out.
    text: String,
    is_empty: bool,
    /// Whether the last character was a quote that may be the closing one.
    follows_quote: bool,
    /// Whether an unescaped quote inside the string waits for its partner.
    has_open_quote: bool,
    /// Whether the last character but for such a quote was a letter.
    follows_letter: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    Key,
    /// It is given out as it comes.
    Text,
    /// The schema wants no string, so it is held to see what it spells.
    Misplaced,
}

impl Transcoder {
    pub fn new(syntax: Syntax) -> Self {
        Self { syntax, ..Self::default() }
    }

    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    /// Adds to `json` what `character` settles. `schema` is that of all the arguments.
    pub fn push(&mut self, character: char, schema: &Value, json: &mut String) -> Result<(), Malformed> {
        let is_in_quotes = matches!(self.state, State::String(_)) && !self.requoter.is_in_string();
        match self.syntax {
            Syntax::Delimited(delimiter) if !is_in_quotes => {
                self.requoter.push(character, delimiter)?.chars().try_for_each(|it| self.read(it, schema, json))
            }
            Syntax::Json | Syntax::Delimited(_) | Syntax::Keywords | Syntax::Tagged(_) => {
                self.read(character, schema, json)
            }
        }
    }

    fn read(&mut self, character: char, schema: &Value, json: &mut String) -> Result<(), Malformed> {
        let is_in_word = character.is_alphanumeric() || "_+-.$".contains(character);
        // Where no key has quotes, models write whatever the schema's keys are.
        let is_in_key = if self.syntax == Syntax::Json { is_in_word } else { is_in_bare_key(character) };
        let is_in_object = self.is_in_object();
        match &mut self.state {
            State::String(_) => return self.push_in_string(character, schema, json),
            State::Word(word) if is_in_word => word.push(character),
            State::BareKey(key) if is_in_key => key.push(character),
            State::Word(_) | State::BareKey(_) => {
                self.end_scalar(schema, json)?;
                return self.read(character, schema, json);
            }
            _ if character.is_whitespace() => {}
            State::Value if self.closers.is_empty() => self.open(character, json)?,
            State::Colon if character == ':' => self.state = State::Value,
            State::Colon if character == '=' && self.syntax == Syntax::Keywords => self.state = State::Value,
            State::Key | State::AfterValue if self.closers.last() == Some(&character) => self.close(json),
            State::Value if !is_in_object && self.closers.last() == Some(&character) => self.close(json),
            State::Key if is_quote(character) => self.begin_string(character, Role::Key),
            State::Key if is_in_key => self.state = State::BareKey(character.into()),
            State::Value if is_quote(character) => self.begin_string_value(character, schema, json),
            State::Value if is_in_word => self.state = State::Word(character.into()),
            State::Value => self.open(character, json)?,
            State::AfterValue if character == ',' => self.next_member(),
            State::AfterValue if is_quote(character) && is_in_object => {
                self.next_member();
                self.begin_string(character, Role::Key);
            }
            State::Key | State::Colon | State::AfterValue | State::Done => return Err(Malformed),
        }
        Ok(())
    }

    /// Supplies the last brace, if nothing else is missing.
    pub fn finish(&mut self, schema: &Value, json: &mut String) -> Result<(), Malformed> {
        if !self.lacks_only_last_brace() {
            return Err(Malformed);
        }
        if !matches!(self.state, State::AfterValue) {
            self.end_scalar(schema, json)?;
        }
        self.close(json);
        Ok(())
    }

    /// Whether that is so if the text ends here.
    pub fn lacks_only_last_brace(&self) -> bool {
        let ends_value = matches!(
            self.state,
            State::AfterValue | State::Word(_) | State::String(Quoted { follows_quote: true, .. })
        );
        ends_value && self.closers.len() == 1 && self.is_in_object()
    }

    fn is_in_object(&self) -> bool {
        matches!(self.path.last(), Some(PathSegment::Key(_)))
    }

    fn open(&mut self, bracket: char, json: &mut String) -> Result<(), Malformed> {
        let (opener, closer, step, state) = match bracket {
            _ if self.path.len() >= MAX_DEPTH => return Err(Malformed),
            '{' => ('{', '}', PathSegment::Key(String::new()), State::Key),
            '[' => ('[', ']', PathSegment::Index(0), State::Value),
            '(' if self.syntax == Syntax::Keywords && self.closers.is_empty() => {
                ('{', ')', PathSegment::Key(String::new()), State::Key)
            }
            '(' => ('[', ')', PathSegment::Index(0), State::Value),
            _ => return Err(Malformed),
        };
        json.extend(self.lead.drain(..).chain([opener]));
        self.closers.push(closer);
        self.path.push(step);
        self.state = state;
        Ok(())
    }

    fn close(&mut self, json: &mut String) {
        json.push(if self.is_in_object() { '}' } else { ']' });
        self.closers.pop();
        self.path.pop();
        self.lead.clear();
        self.state = if self.closers.is_empty() { State::Done } else { State::AfterValue };
    }

    fn next_member(&mut self) {
        self.lead.push(',');
        self.state = match self.path.last_mut() {
            Some(PathSegment::Index(index)) => {
                *index += 1;
                State::Value
            }
            Some(PathSegment::Key(_)) | None => State::Key,
        };
    }

    fn begin_string_value(&mut self, quote: char, schema: &Value, json: &mut String) {
        if Types::at(schema, &self.path).has(Types::STRING) {
            json.extend(self.lead.drain(..).chain(['"']));
            self.begin_string(quote, Role::Text);
        } else {
            self.begin_string(quote, Role::Misplaced);
        }
    }

    fn begin_string(&mut self, quote: char, role: Role) {
        let unescaper = Unescaper::default();
        let text = String::new();
        self.state = State::String(Quoted {
            quote,
            role,
            unescaper,
            text,
            is_empty: true,
            follows_quote: false,
            has_open_quote: false,
            follows_letter: false,
        });
    }

    fn push_in_string(&mut self, character: char, schema: &Value, json: &mut String) -> Result<(), Malformed> {
        let State::String(string) = &mut self.state else { return Err(Malformed) };
        if take(&mut string.follows_quote) {
            if character.is_whitespace() || character == ',' || self.closers.last() == Some(&character) {
                self.end_scalar(schema, json)?;
                return self.read(character, schema, json);
            }
            // Python's triple quotes are not a pair inside a string.
            if string.is_empty && character == string.quote {
                return Err(Malformed);
            }
            string.text.push(string.quote);
            // An apostrophe within a word has no partner.
            string.has_open_quote = !(string.quote == '\'' && string.follows_letter && character.is_alphabetic());
        }
        if character == string.quote && !string.unescaper.follows_backslash() && !take(&mut string.has_open_quote) {
            string.unescaper.flush(&mut string.text);
            string.follows_quote = true;
        } else {
            string.unescaper.push(character, &mut string.text);
            string.is_empty = false;
            string.follows_letter = character.is_alphabetic();
        }
        match string.role {
            Role::Key if string.follows_quote => return self.end_scalar(schema, json),
            Role::Text => escape(&take(&mut string.text), json),
            Role::Key | Role::Misplaced => {}
        }
        Ok(())
    }

    fn end_key(&mut self, key: String) {
        self.lead += &(quoted(&key) + ":");
        self.path.pop();
        self.path.push(PathSegment::Key(key));
        self.state = State::Colon;
    }

    /// Ends a key, a string or a word.
    fn end_scalar(&mut self, schema: &Value, json: &mut String) -> Result<(), Malformed> {
        let value = match replace(&mut self.state, State::AfterValue) {
            State::BareKey(key) => {
                self.end_key(key.trim_end().into());
                return Ok(());
            }
            State::String(Quoted { role: Role::Key, text, .. }) => {
                self.end_key(text);
                return Ok(());
            }
            State::String(Quoted { role: Role::Text, .. }) => "\"".into(),
            State::String(Quoted { role: Role::Misplaced, text, .. }) => {
                let types = Types::at(schema, &self.path);
                let spelled = spelled(&text, types, schema, &self.path);
                spelled.filter(|value| types.has(Types::of_json(value))).unwrap_or_else(|| quoted(&text))
            }
            State::Word(word) => word_as_json(&word, Types::at(schema, &self.path))?,
            State::Value | State::Key | State::Colon | State::AfterValue | State::Done => return Err(Malformed),
        };
        json.extend([take(&mut self.lead), value]);
        Ok(())
    }
}

/// The JSON that all of `text` spells, unless that is a string. It lies at `path`, where `schema` allows `types`.
pub fn spelled(text: &str, types: Types, schema: &Value, path: &[PathSegment]) -> Option<String> {
    let text = text.trim();
    let is_loose = !types.has(Types::STRING);
    if !(text.starts_with(['{', '[']) || is_loose && text.starts_with('(')) {
        return literal(text, is_loose);
    }
    let mut transcoder = Transcoder { path: path.to_vec(), ..Transcoder::default() };
    let mut json = String::new();
    text.chars().try_for_each(|character| transcoder.push(character, schema, &mut json)).ok()?;
    transcoder.is_done().then_some(json)
}

fn word_as_json(word: &str, types: Types) -> Result<String, Malformed> {
    let wants_string = types.has(Types::STRING) && types != Types::ANY;
    match literal(word, true) {
        Some(json) if json == "null" || !wants_string || types.has(Types::of_json(&json)) => Ok(json),
        Some(json) if is_number(&json) && types.has_numbers() => Ok(json),
        Some(_) => Ok(quoted(word)),
        // A date or a postcode. Any other word may be a variable or a placeholder.
        None if wants_string && word.starts_with(|first: char| first.is_ascii_digit()) => Ok(quoted(word)),
        None => Err(Malformed),
    }
}

/// A number, a boolean or null, as JSON or Python writes it. If it `is_loose`, then also as people do.
fn literal(word: &str, is_loose: bool) -> Option<String> {
    for [json, python] in [["true", "True"], ["false", "False"], ["null", "None"]] {
        if [json, python].iter().any(|name| word == *name || is_loose && word.eq_ignore_ascii_case(name)) {
            return Some(json.into());
        }
    }
    let mut number = word.to_owned();
    if is_loose {
        number = word.strip_prefix('+').unwrap_or(word).replacen("-.", "-0.", 1);
        if number.starts_with('.') {
            number.insert(0, '0');
        } else if number.ends_with('.') {
            number.push('0');
        }
    }
    is_number(&number).then_some(number)
}

fn is_quote(character: char) -> bool {
    matches!(character, '"' | '\'')
}

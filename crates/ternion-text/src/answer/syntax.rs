//! The syntax around a call's arguments. It is short, so it is parsed afresh as each character comes.

use super::may_become;
use crate::Tool;
use crate::form::{
    FUNCTION, FUNCTION_END, GRANITE, LLAMA, MISTRAL, MISTRAL_ARGUMENTS, MISTRAL_ID, OPENERS, TAG, TAG_END,
};

/// The most syntax that is held at once. It has room for the longest name, and keeps the parsing linear.
pub const MAX_SYNTAX_BYTES: usize = 512;

/// Why text is not what was looked for.
#[derive(Clone, Copy, Debug)]
pub enum Miss {
    /// More of it may make it so.
    Unfinished,
    Prose,
}

pub type Parsed<T> = Result<T, Miss>;

/// What may begin a call at some place in an answer.
#[derive(Clone, Copy, Debug)]
pub struct Openers {
    pub markers: &'static [&'static str],
    /// Whether JSON with no marker may.
    pub takes_bare: bool,
    pub starts_line: bool,
}

pub struct Opening {
    pub marker: Option<&'static str>,
    pub body: Body,
}

/// What follows a marker. A tool is given by its index.
pub enum Body {
    /// An object with the name and the arguments, whose brace has been passed.
    Object { is_in_list: bool },
    /// The arguments, as JSON.
    Json(usize),
    /// The arguments, as XML.
    Parameters(usize),
}

/// What comes next in the object around a call.
pub enum Field {
    Name(usize),
    /// Its value comes next, and begins with this character.
    Arguments(char),
    /// One that says nothing, such as the id.
    Other,
    End,
}

/// What follows a call.
pub enum Tail {
    /// A bracket or a tag, which may show that it was not a mere example.
    Closer { confirms: bool },
    /// Another call's object, whose brace has been passed.
    Object,
    /// The closing tag, another call's marker, or the end of the answer.
    End,
}

#[derive(Clone, Copy)]
pub struct Parser<'a> {
    /// What is left to read.
    pub text: &'a str,
    /// Whether the answer ends with it.
    pub is_last: bool,
}

impl<'a> Parser<'a> {
    pub fn opening(&mut self, openers: Openers, tools: &[Tool]) -> Parsed<Opening> {
        let marker = self.skip_any(openers.markers)?;
        let body = match marker {
            Some(TAG) if self.skip(FUNCTION)? => self.function(tools)?,
            // With no tag around it, one within a sentence is an example.
            Some(FUNCTION) if openers.starts_line => self.function(tools)?,
            Some(MISTRAL) if !matches!(self.peek()?, '[' | '{') => self.mistral_name(tools)?,
            Some(TAG | MISTRAL | GRANITE | LLAMA) => self.object()?,
            None if openers.takes_bare => self.object()?,
            Some(_) | None => return Err(Miss::Prose),
        };
        Ok(Opening { marker, body })
    }

    fn object(&mut self) -> Parsed<Body> {
        let is_in_list = self.skip("[")?;
        self.expect("{")?;
        Ok(Body::Object { is_in_list })
    }

    fn function(&mut self, tools: &[Tool]) -> Parsed<Body> {
        let tool = self.tool(&['>'], tools)?;
        self.expect(">")?;
        Ok(if self.peek()? == '{' { Body::Json(tool) } else { Body::Parameters(tool) })
    }

    /// Some converted vocabularies have no text for the marker before the arguments.
    fn mistral_name(&mut self, tools: &[Tool]) -> Parsed<Body> {
        let tool = self.tool(&['[', '{'], tools)?;
        if self.skip(MISTRAL_ID)? {
            self.text = self.text.trim_start_matches(|it: char| it.is_ascii_alphanumeric());
        }
        self.skip(MISTRAL_ARGUMENTS)?;
        if self.peek()? == '{' { Ok(Body::Json(tool)) } else { Err(Miss::Prose) }
    }

    /// An object with any other key is not a call. It may be a tool's definition. Only if it `is_marked` may it have
    /// OpenAI's shape, or the doubled braces that Qwen 2.5's first template showed.
    pub fn field(&mut self, is_marked: bool, tools: &[Tool]) -> Parsed<Field> {
        self.skip(",")?;
        if self.skip("}")? {
            return Ok(Field::End);
        }
        if is_marked && self.skip("{")? {
            return Ok(Field::Other);
        }
        let key = self.key(&["name", "function", "arguments", "parameters", "args", "id", "type"])?;
        match key {
            "function" if is_marked && self.skip("{")? => Ok(Field::Other),
            "name" | "function" => {
                let quote = self.skip_any(&["\"", "'"])?.ok_or(Miss::Prose)?;
                let tool = self.tool(&['"', '\''], tools)?;
                self.expect(quote).map(|()| Field::Name(tool))
            }
            "arguments" | "parameters" | "args" if self.skip_any(&["null", "None"])?.is_some() => Ok(Field::Other),
            "arguments" | "parameters" | "args" => {
                self.text = self.text.trim_start();
                self.peek().map(Field::Arguments)
            }
            _ => {
                self.text = &self.text[self.text.find([',', '}']).ok_or(Miss::Unfinished)?..];
                Ok(Field::Other)
            }
        }
    }

    /// One of `keys` in either kind of quotes, and its colon.
    fn key(&mut self, keys: &[&'static str]) -> Parsed<&'static str> {
        let quote = self.skip_any(&["\"", "'"])?.ok_or(Miss::Prose)?;
        let key = self.skip_any(keys)?.ok_or(Miss::Prose)?;
        self.expect(quote)?;
        self.expect(":").map(|()| key)
    }

    /// Models forget the closing tag before another call and at the end, and write a brace too many.
    pub fn tail(&mut self, is_marked: bool) -> Parsed<Tail> {
        if self.skip(TAG_END)? {
            return Ok(Tail::End);
        }
        if let Some(closer) = self.skip_any(&["}", ";", "]", FUNCTION_END])? {
            return Ok(Tail::Closer { confirms: is_marked && matches!(closer, "]" | FUNCTION_END) });
        }
        if self.text.trim_start().is_empty() || { *self }.skip_any(&OPENERS)?.is_some() {
            return Ok(Tail::End);
        }
        self.skip(",")?;
        Ok(if self.skip_any(&["{", "]"])?.ok_or(Miss::Prose)? == "{" {
            Tail::Object
        } else {
            Tail::Closer { confirms: is_marked }
        })
    }

    /// The index of the tool whose name comes next, before one of `ends`. Models that learned from OpenAI's transcripts
    /// put it in a namespace.
    fn tool(&mut self, ends: &[char], tools: &[Tool]) -> Parsed<usize> {
        let mut is_begun = false;
        for prefix in ["", "functions."] {
            is_begun |= may_become(self.text.trim_start(), prefix);
            let Some(text) = self.text.trim_start().strip_prefix(prefix) else { continue };
            for (index, tool) in tools.iter().enumerate() {
                let rest = text.strip_prefix(&tool.name).map(str::trim_start);
                if let Some(rest) = rest.filter(|rest| rest.starts_with(ends)) {
                    self.text = rest;
                    return Ok(index);
                }
                is_begun |= rest == Some("") || tool.name.starts_with(text);
            }
        }
        Err(if is_begun { Miss::Unfinished } else { Miss::Prose })
    }

    /// The next character that is not white space.
    pub fn peek(&self) -> Parsed<char> {
        self.text.trim_start().chars().next().ok_or(Miss::Unfinished)
    }

    /// Passes white space and `marker`, if that comes next.
    pub fn skip(&mut self, marker: &str) -> Parsed<bool> {
        let text = self.text.trim_start();
        if !self.is_last && may_become(text, marker) {
            return Err(Miss::Unfinished);
        }
        Ok(text.strip_prefix(marker).map(|rest| self.text = rest).is_some())
    }

    /// Likewise for any of `markers`, none of which begins with another.
    pub fn skip_any(&mut self, markers: &[&'static str]) -> Parsed<Option<&'static str>> {
        for marker in markers {
            if self.skip(marker)? {
                return Ok(Some(marker));
            }
        }
        Ok(None)
    }

    pub fn expect(&mut self, marker: &str) -> Parsed<()> {
        if self.skip(marker)? { Ok(()) } else { Err(Miss::Prose) }
    }
}

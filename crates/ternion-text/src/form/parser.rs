//! The syntax around a call's arguments. It is short, so it is parsed afresh as each character comes.

use super::{Definition, Form, Syntax};
use crate::Tool;

/// The most syntax that is held at once. It has room for the longest name, and keeps the parsing linear.
pub const MAX_SYNTAX_BYTES: usize = 512;

/// Models that learned from OpenAI's transcripts put their tools in this namespace.
pub const NAMESPACE: &str = "functions.";

/// Why text is not what was looked for.
#[derive(Clone, Copy, Debug)]
pub enum Miss {
    /// More of it may make it so.
    Unfinished,
    Prose,
}

pub type Parsed<T> = Result<T, Miss>;

/// A place in an answer where a call may begin.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    /// The model's own.
    pub form: Form,
    /// Whether no grammar binds the answer, so that any of the common forms may come too.
    pub is_free: bool,
    /// Whether a call may have no marker here.
    pub takes_bare: bool,
    pub starts_line: bool,
    /// The tool that the message is addressed to, if this is its start.
    pub recipient: Option<usize>,
}

impl Site {
    fn forms(self) -> impl Iterator<Item = Form> {
        let others = Form::COMMON.into_iter().filter(move |&form| self.is_free && form != self.form);
        std::iter::once(self.form).chain(others)
    }
}

/// What shows that a call is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    None,
    /// A tag, which prose about calls may have too.
    Tag,
    /// A token that has no other use.
    Token,
}

pub struct Opening {
    pub evidence: Evidence,
    pub is_in_list: bool,
    pub body: Body,
}

impl Opening {
    /// That of a call outside any list.
    pub fn new(evidence: Evidence, body: Body) -> Self {
        Self { evidence, is_in_list: false, body }
    }
}

/// What a call goes on with. A tool is given by its index.
pub enum Body {
    /// An object with the name and the arguments, whose brace has been passed.
    Object,
    Arguments(usize, Syntax),
    /// No arguments at all.
    Empty(usize),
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
    /// Another call, with no opener of its own.
    Next(Body),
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
    /// The start of a call in any form that `site` takes, and that form.
    pub fn opening(&mut self, site: Site, tools: &[Tool]) -> Parsed<(Form, Opening)> {
        for form in site.forms() {
            let mut parser = *self;
            let takes_bare = site.takes_bare && form == site.form;
            match (form.definition().open)(&mut parser, Site { takes_bare, ..site }, tools) {
                Ok(opening) => {
                    *self = parser;
                    return Ok((form, opening));
                }
                Err(Miss::Unfinished) => return Err(Miss::Unfinished),
                Err(Miss::Prose) => {}
            }
        }
        Err(Miss::Prose)
    }

    /// Passes the opening `token`, which a call may lack if `site` allows that.
    pub fn token_or_bare(&mut self, token: &str, site: Site) -> Parsed<Evidence> {
        match self.skip(token)? {
            true => Ok(Evidence::Token),
            false if site.takes_bare => Ok(Evidence::None),
            false => Err(Miss::Prose),
        }
    }

    /// Passes the `token` before all calls. Models forget it, but a grammar knows of no call without it.
    pub fn outer_token(&mut self, token: &str, site: Site) -> Parsed<()> {
        if self.skip(token)? || site.is_free { Ok(()) } else { Err(Miss::Prose) }
    }

    /// The start of `tool`'s arguments as JSON, or else the `closer` of its call, which is left.
    pub fn json_or_none(&self, tool: usize, closer: &str) -> Parsed<Body> {
        if { *self }.skip(closer)? {
            return Ok(Body::Empty(tool));
        }
        self.expect_peek('{').map(|()| Body::Arguments(tool, Syntax::Json))
    }

    /// The start of one call's object, or of a list of them.
    pub fn objects(&mut self, evidence: Evidence) -> Parsed<Opening> {
        let is_in_list = self.skip("[")?;
        Ok(Opening { evidence, is_in_list, body: self.object()? })
    }

    pub fn object(&mut self) -> Parsed<Body> {
        self.expect("{").map(|()| Body::Object)
    }

    /// A tool's name before a parenthesis, or a call's object in its place.
    pub fn python_call(&mut self, tools: &[Tool]) -> Parsed<Body> {
        if self.skip("{")? {
            return Ok(Body::Object);
        }
        self.tool(&['('], tools).map(|tool| Body::Arguments(tool, Syntax::Keywords))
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
    pub fn tail(&mut self, form: Form, site: Site, is_marked: bool, tools: &[Tool]) -> Parsed<Tail> {
        let Definition { closing_tags, next, .. } = form.definition();
        if let Some(tag) = self.skip_any(closing_tags)? {
            return Ok(if closing_tags.last() == Some(&tag) {
                Tail::End
            } else {
                Tail::Closer { confirms: is_marked }
            });
        }
        if let Some(closer) = self.skip_any(&["}", ";", "]"])? {
            return Ok(Tail::Closer { confirms: is_marked && closer == "]" });
        }
        if self.is_at_end()? || self.is_at_opener(site)? {
            return Ok(Tail::End);
        }
        self.skip(",")?;
        if self.skip("]")? {
            return Ok(Tail::Closer { confirms: is_marked });
        }
        next(self, tools).map(Tail::Next)
    }

    fn is_at_opener(mut self, site: Site) -> Parsed<bool> {
        for form in site.forms() {
            if self.skip_any(form.definition().openers)?.is_some() {
                return Ok(true);
            }
        }
        Ok(site.is_free && self.skip(super::xml::FUNCTION)?)
    }

    /// The index of the tool whose name comes next, before one of `ends`.
    pub fn tool(&mut self, ends: &[char], tools: &[Tool]) -> Parsed<usize> {
        let mut is_begun = false;
        for prefix in ["", NAMESPACE] {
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

    /// Passes all up to the next white space or marker.
    pub fn word(&mut self) -> Parsed<&'a str> {
        let end = self.text.find(|it: char| it.is_whitespace() || it == '<');
        let word;
        (word, self.text) =
            self.text.split_at(end.or(self.is_last.then_some(self.text.len())).ok_or(Miss::Unfinished)?);
        Ok(word)
    }

    /// Whether only white space is left of the answer.
    pub fn is_at_end(&self) -> Parsed<bool> {
        let is_blank = self.text.trim_start().is_empty();
        if is_blank && !self.is_last { Err(Miss::Unfinished) } else { Ok(is_blank) }
    }

    pub fn skip_space(&mut self) -> Parsed<()> {
        self.is_at_end()?;
        self.text = self.text.trim_start();
        Ok(())
    }

    /// Checks that `character` comes next, and leaves it.
    pub fn expect_peek(&self, character: char) -> Parsed<()> {
        if self.peek()? == character { Ok(()) } else { Err(Miss::Prose) }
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

/// The index of the tool that `name` stands for.
pub fn find_tool(name: &str, tools: &[Tool]) -> Option<usize> {
    let position = |name: &str| tools.iter().position(|tool| tool.name == name);
    name.strip_prefix(NAMESPACE).and_then(position).or_else(|| position(name))
}

/// Whether `text` is too short to tell if it starts with `marker`.
pub fn may_become(text: &str, marker: &str) -> bool {
    text.len() < marker.len() && marker.starts_with(text)
}

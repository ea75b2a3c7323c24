//! Reads what may be a call, from its first character on.
//!
//! Nothing that has been streamed can be taken back, so an attempt holds its parts until it *commits*: when an offered
//! tool's first argument has begun, or if the call may be a mere example, when its arguments are too long for one or it
//! has ended properly.

use std::mem::{replace, take};

use serde_json::Value;

use super::custom::InputReader;
use super::quoted::QuotedArguments;
use super::tagged::Parameters;
use super::transcode::Transcoder;
use super::{CallHead, Malformed, Part, append, may_become};
use crate::form::Syntax;
use crate::form::parser::{Body, Evidence, Field, MAX_SYNTAX_BYTES, Miss, Parsed, Parser, Site, Tail};
use crate::{Form, Tool};

/// JSON with no marker, or a tag within a sentence, may be an example while its arguments are no longer than this.
const EXAMPLE_BYTES: usize = 64;

#[derive(Clone, Debug)]
pub struct Attempt {
    /// The text that is not part of a whole, committed call. It is read again as prose if the attempt fails.
    pub source: String,
    site: Site,
    /// Whether a grammar has made it a call, or it goes on from one.
    is_certain: bool,
    /// The one that it turned out to be in.
    form: Form,
    evidence: Evidence,
    is_in_list: bool,
    stage: Stage,
    /// What the stage has yet to parse.
    syntax: String,
    call: Progress,
    parts: Vec<Part>,
    argument_bytes: usize,
    is_committed: bool,
}

#[derive(Clone, Debug)]
enum Stage {
    Opening,
    /// In the object that has a call's name and arguments.
    Fields,
    Json(Transcoder),
    Quoted(QuotedArguments),
    Parameters(Parameters),
    Tail,
}

/// How far one call has got.
#[derive(Clone, Debug, Default)]
struct Progress {
    /// Its index.
    tool: Option<usize>,
    /// Whether it is an object with a name, which has more to it than the arguments.
    has_fields: bool,
    /// Arguments that came before the name.
    unnamed: String,
    has_begun: bool,
    has_ended: bool,
    input: Option<InputReader>,
}

pub enum Verdict {
    Undecided,
    /// The calls are over, and this text followed them.
    Ended(String),
    Failed,
}

impl Attempt {
    pub fn new(site: Site, is_certain: bool) -> Self {
        Self {
            source: String::new(),
            site,
            is_certain,
            form: site.form,
            evidence: Evidence::None,
            is_in_list: false,
            stage: Stage::Opening,
            syntax: String::new(),
            call: Progress::default(),
            parts: Vec::new(),
            argument_bytes: 0,
            is_committed: false,
        }
    }

    /// Reads a character, or with none the end of the answer, and adds to `parts` what is committed.
    pub fn push(&mut self, character: Option<char>, tools: &[Tool], parts: &mut Vec<Part>) -> Verdict {
        self.source.extend(character);
        let verdict = self.read(character, tools, parts).unwrap_or(Verdict::Failed);
        let is_long = self.argument_bytes > if self.may_be_example() { EXAMPLE_BYTES } else { "{}".len() };
        if self.is_committed || is_long && !matches!(verdict, Verdict::Failed) {
            self.commit(parts);
        }
        verdict
    }

    /// Ends at the token limit. A call stays unfinished, and markup that has not got as far as a name is dropped.
    pub fn cut(&mut self, tools: &[Tool], parts: &mut Vec<Part>) -> Verdict {
        let may_be_prose = match self.stage {
            Stage::Opening if self.site.recipient.is_some() => false,
            // A word may only have looked like the start of a tool's name.
            Stage::Opening if !self.source.starts_with(['<', '[', '{']) => true,
            Stage::Opening if self.source.len() == 1 => !self.site.starts_line,
            Stage::Opening => self.source.starts_with('[') && !self.source.starts_with("[T") && !self.is_certain,
            Stage::Fields | Stage::Json(_) | Stage::Quoted(_) | Stage::Parameters(_) | Stage::Tail => {
                let begins_with_name = self.call.unnamed.is_empty() && self.syntax.trim_start().starts_with("\"name");
                let is_named = self.argument_bytes > 0 || self.call.tool.is_some() || begins_with_name;
                !self.is_marked() && !self.is_certain && !is_named
            }
        };
        if may_be_prose {
            return Verdict::Failed;
        }
        self.begin_call(tools);
        self.commit(parts);
        Verdict::Ended(String::new())
    }

    fn is_marked(&self) -> bool {
        self.evidence != Evidence::None
    }

    fn may_be_example(&self) -> bool {
        match self.evidence {
            _ if self.is_certain => false,
            Evidence::None => true,
            Evidence::Tag => !self.site.starts_line,
            Evidence::Token => false,
        }
    }

    fn commit(&mut self, parts: &mut Vec<Part>) {
        self.is_committed = true;
        self.parts.drain(..).for_each(|part| append(parts, part));
    }

    fn read(&mut self, character: Option<char>, tools: &[Tool], parts: &mut Vec<Part>) -> Result<Verdict, Malformed> {
        if self.is_in_arguments() {
            self.read_arguments(character, tools)?;
        } else {
            self.syntax.extend(character);
        }
        while !self.is_in_arguments() {
            let syntax = take(&mut self.syntax);
            let mut parser = Parser { text: &syntax, is_last: character.is_none() };
            match self.parse(&mut parser, tools, parts) {
                Ok(true) => return Ok(Verdict::Ended(parser.text.into())),
                Ok(false) if self.is_in_arguments() => {
                    // The parser has only peeked at them, so this is white space and one character.
                    parser.text.chars().try_for_each(|it| self.read_arguments(Some(it), tools))?;
                }
                Ok(false) => self.syntax = parser.text.into(),
                Err(Miss::Unfinished) if character.is_some() && syntax.len() < MAX_SYNTAX_BYTES => {
                    self.syntax = syntax;
                    break;
                }
                // The object lacks its brace.
                Err(_) if matches!(self.stage, Stage::Fields) && self.call.has_ended => {
                    self.syntax = syntax;
                    self.stage = Stage::Tail;
                }
                Err(_) if matches!(self.stage, Stage::Tail) && self.is_committed => return Ok(Verdict::Ended(syntax)),
                Err(_) => return Err(Malformed),
            }
        }
        Ok(Verdict::Undecided)
    }

    pub fn is_in_arguments(&self) -> bool {
        matches!(self.stage, Stage::Json(_) | Stage::Quoted(_) | Stage::Parameters(_))
    }

    /// Takes one step through the syntax, and says whether the calls are over.
    fn parse(&mut self, parser: &mut Parser<'_>, tools: &[Tool], parts: &mut Vec<Part>) -> Parsed<bool> {
        match self.stage {
            Stage::Opening => {
                let (form, opening) = parser.opening(self.site, tools)?;
                self.form = form;
                self.evidence = opening.evidence;
                self.is_in_list = opening.is_in_list;
                self.begin_body(opening.body, tools);
            }
            Stage::Fields => self.take_field(parser, tools)?,
            Stage::Tail => return self.take_tail(parser, tools, parts),
            Stage::Json(_) | Stage::Quoted(_) | Stage::Parameters(_) => {}
        }
        Ok(false)
    }

    fn begin_body(&mut self, body: Body, tools: &[Tool]) {
        self.call = Progress::default();
        match body {
            Body::Object => {
                self.call.has_fields = true;
                self.stage = Stage::Fields;
            }
            Body::Arguments(tool, syntax) => {
                self.call.tool = Some(tool);
                self.stage = match syntax {
                    Syntax::Json | Syntax::Delimited(_) | Syntax::Keywords => Stage::Json(Transcoder::new(syntax)),
                    Syntax::Tagged(tags) => Stage::Parameters(Parameters::new(tags)),
                };
            }
            Body::Empty(tool) => {
                self.call.tool = Some(tool);
                self.end_without_arguments(tools);
            }
        }
    }

    fn end_without_arguments(&mut self, tools: &[Tool]) {
        self.add_arguments("{}", tools);
        self.end_call();
        self.stage = Stage::Tail;
    }

    fn take_field(&mut self, parser: &mut Parser<'_>, tools: &[Tool]) -> Parsed<()> {
        let is_marked = self.is_marked();
        match parser.field(is_marked, tools)? {
            Field::Other => {}
            Field::End if self.call.has_ended => self.stage = Stage::Tail,
            // Only after a marker is a name alone a call.
            Field::End if is_marked && self.call.tool.is_some() => self.end_without_arguments(tools),
            Field::Name(tool) if self.call.tool.is_none() => {
                self.call.tool = Some(tool);
                if !self.call.unnamed.is_empty() {
                    self.stage = Stage::Json(Transcoder::default());
                    let json = take(&mut self.call.unnamed);
                    json.chars().try_for_each(|it| self.read_arguments(Some(it), tools)).map_err(|_| Miss::Prose)?;
                }
            }
            Field::Arguments(_) if self.call.has_ended || !self.call.unnamed.is_empty() => return Err(Miss::Prose),
            Field::Arguments('{') => self.stage = Stage::Json(Transcoder::default()),
            Field::Arguments('"') => {
                parser.expect("\"")?;
                self.stage = Stage::Quoted(QuotedArguments::default());
            }
            Field::Name(_) | Field::Arguments(_) | Field::End => return Err(Miss::Prose),
        }
        Ok(())
    }

    fn take_tail(&mut self, parser: &mut Parser<'_>, tools: &[Tool], parts: &mut Vec<Part>) -> Parsed<bool> {
        // After such a token, no closing tag is needed to show that the call is meant.
        if self.evidence == Evidence::Token {
            self.commit(parts);
        }
        let before = parser.text;
        let tail = parser.tail(self.form, self.site, self.is_marked(), tools)?;
        let confirms = match tail {
            Tail::Closer { confirms } => confirms,
            Tail::Next(_) => self.is_marked() || !self.is_in_list,
            Tail::End => true,
        };
        if confirms {
            self.commit(parts);
        }
        let Tail::Next(body) = tail else { return Ok(matches!(tail, Tail::End)) };
        if replace(&mut self.is_committed, false) {
            self.source = before.into();
            self.argument_bytes = 0;
            self.is_certain = true;
        }
        self.begin_body(body, tools);
        Ok(false)
    }

    fn read_arguments(&mut self, character: Option<char>, tools: &[Tool]) -> Result<(), Malformed> {
        let tool = self.call.tool.map(|index| &tools[index]);
        // The JSON of a strict tool already fits, so none of its values may change its type.
        let is_typed = |tool: &&Tool| !tool.is_strict || !matches!(self.stage, Stage::Json(_));
        let schema = tool.filter(is_typed).map_or(&Value::Null, |tool| &tool.parameters);
        let closing_tags = self.form.definition().closing_tags;
        let mut json = String::new();
        let rest = match (&mut self.stage, character) {
            (Stage::Json(_), None) if !self.syntax.is_empty() => Err(Malformed),
            (Stage::Json(transcoder), None) => transcoder.finish(schema, &mut json).map(|()| Some(String::new())),
            // A closing tag may have come in place of the last brace, or a quote inside a string may be before markup.
            (Stage::Json(transcoder), Some(character))
                if !self.syntax.is_empty() || character == '<' && transcoder.lacks_only_last_brace() =>
            {
                self.syntax.push(character);
                if closing_tags.iter().any(|tag| may_become(&self.syntax, tag)) {
                    return Ok(());
                }
                let held = take(&mut self.syntax);
                if closing_tags.contains(&&*held) {
                    transcoder.finish(schema, &mut json).map(|()| Some(held))
                } else {
                    held.chars().try_for_each(|it| transcoder.push(it, schema, &mut json)).map(|()| None)
                }
            }
            (Stage::Json(transcoder), Some(character)) => {
                transcoder.push(character, schema, &mut json).map(|()| transcoder.is_done().then(String::new))
            }
            (Stage::Quoted(string), Some(character)) => {
                string.push(character, tool, &mut json).map(|is_done| is_done.then(String::new))
            }
            (Stage::Parameters(parameters), _) => parameters
                .push(character, schema, &mut json)
                .map(|()| parameters.is_done.then(|| take(&mut parameters.held))),
            (Stage::Quoted(_), None) | (Stage::Opening | Stage::Fields | Stage::Tail, _) => Err(Malformed),
        }?;
        self.add_arguments(&json, tools);
        if let Some(rest) = rest {
            self.syntax = rest;
            self.stage = if self.call.has_fields { Stage::Fields } else { Stage::Tail };
            self.end_call();
        }
        Ok(())
    }

    fn begin_call(&mut self, tools: &[Tool]) {
        let Some(tool) = self.call.tool.filter(|_| !self.call.has_begun).map(|index| &tools[index]) else { return };
        let is_custom = tool.custom.is_some();
        self.parts.push(Part::Call(CallHead { id: String::new(), name: tool.name.clone(), is_custom }));
        self.call.has_begun = true;
        self.call.input = is_custom.then(InputReader::new);
    }

    fn add_arguments(&mut self, json: &str, tools: &[Tool]) {
        if self.call.tool.is_none() {
            self.call.unnamed += json;
            return;
        }
        self.begin_call(tools);
        self.argument_bytes += json.len();
        let text = self.call.input.as_mut().map_or_else(|| json.into(), |input| input.push(json));
        append(&mut self.parts, Part::Arguments(text));
    }

    /// Does nothing while the name is still to come.
    fn end_call(&mut self) {
        if self.call.has_begun {
            append(
                &mut self.parts,
                Part::Arguments(self.call.input.take().map(InputReader::finish).unwrap_or_default()),
            );
            self.parts.push(Part::CallEnd);
            self.call.has_ended = true;
        }
    }
}

//! The grammar of a whole answer: its thinking, and then its text or its calls.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::cfg::{Cfg, Symbol};
use super::messages::{self, Endings};
use super::meter::{Fault, Outcome};
use super::pattern::Pattern;
use super::schema::{self, Level, Options, Signs, Style};
use super::{Format, notation};
use crate::answer::Types;
use crate::form::parser::NAMESPACE;
use crate::form::{BareStart, Definition, Spelling, Syntax};
use crate::{Error, Form, Result, Thinking, Tool};

/// Of all of a request's schemas and grammars together, the schemas as compact JSON.
const MAX_BYTES: usize = 1 << 20;

/// What an answer must be. Thinking before it is free.
pub struct Rules<'a> {
    /// As the prompt left it.
    pub thinking: Thinking,
    /// The most tokens of thinking, after which it is closed for the model.
    pub thinking_budget: Option<usize>,
    /// What an answer that is not a call must fit.
    pub format: Option<&'a Format>,
    /// The calls that it may be.
    pub calls: Option<CallRules<'a>>,
}

/// The calls that an answer may be.
pub struct CallRules<'a> {
    /// At least one.
    pub tools: Vec<&'a Tool>,
    /// How they are written.
    pub form: Form,
    /// Otherwise text will do too, and only strict tools are held to their schemas.
    pub is_forced: bool,
    /// The most in one answer.
    pub most: usize,
}

impl Rules<'_> {
    /// Gives the symbol for an answer, and the keywords that it does not enforce.
    pub(super) fn write(&self, cfg: &mut Cfg<'_>) -> Result<(Symbol, Vec<String>)> {
        let mut answer = Answer { cfg, bytes: 0, unenforced: BTreeSet::new(), parts: Vec::new(), part: Part::Calls };
        match answer.write(self) {
            Ok(start) => Ok((start, answer.unenforced.into_iter().map(String::from).collect())),
            Err(fault) => Err(answer.part.error(fault.into_reason())),
        }
    }

    /// The error for a fault of the grammar as a whole.
    pub(super) fn error(&self, reason: String) -> Error {
        self.format.map_or(Part::Calls, Part::Format).error(reason)
    }
}

/// What a fault is put down to.
#[derive(Clone, Copy)]
enum Part<'a> {
    Format(&'a Format),
    Tool(&'a Tool),
    Calls,
}

impl Part<'_> {
    fn error(self, reason: String) -> Error {
        Error::Schema(match self {
            Self::Format(Format::Json { .. }) | Self::Calls => format!("the schema cannot be enforced: {reason}"),
            Self::Format(Format::Regex(_)) => format!("the regular expression cannot be enforced: {reason}"),
            Self::Format(Format::Choice(_)) => format!("the choice cannot be enforced: {reason}"),
            Self::Format(Format::Lark(_)) => format!("the grammar cannot be enforced: {reason}"),
            Self::Tool(tool) => format!("the schema cannot be enforced: {reason}, in the tool `{}`", tool.name),
        })
    }
}

struct Answer<'a, 'meter> {
    cfg: &'a mut Cfg<'meter>,
    bytes: usize,
    unenforced: BTreeSet<&'static str>,
    /// Those that must have a text.
    parts: Vec<(Part<'a>, Symbol)>,
    /// The one that is being worked on.
    part: Part<'a>,
}

impl<'a> Answer<'a, '_> {
    fn write(&mut self, rules: &Rules<'a>) -> Outcome<Symbol> {
        // A model that could not end its white space would never get to the answer.
        let space = self.cfg.patterns.regex(r"[ \n]{0,2}")?;
        // Those before which white space does no harm, and the others.
        let mut spaced = Vec::new();
        let mut exact = Vec::new();
        let mut calls = Symbol::NOTHING;
        if let Some(call_rules) = &rules.calls {
            calls = self.calls(call_rules)?;
            let opener = self.cfg.literal(call_rules.form.definition().spelling.opener);
            spaced.push(self.cfg.sequence(&[opener, calls]));
        }
        let mut formatted = Symbol::NOTHING;
        if let Some(format) = rules.format.filter(|_| rules.calls.as_ref().is_none_or(|calls| !calls.is_forced)) {
            self.part = Part::Format(format);
            formatted = self.format(format, false)?;
            self.parts.push((self.part, formatted));
            if format.schema().is_some() { &mut spaced } else { &mut exact }.push(formatted);
        }
        let productive = self.cfg.productive_rules()?;
        for (part, symbol) in std::mem::take(&mut self.parts) {
            self.part = part;
            if !self.cfg.has_text(symbol, &productive)? {
                return Err(Fault::Invalid("nothing fits it".into()));
            }
        }

        let optional_calls = rules.calls.as_ref().filter(|calls| rules.format.is_none() && !calls.is_forced);
        let header_form = if let Thinking::InHeader(form) = rules.thinking { Some(form) } else { None };
        if let Some(form) = header_form.or(rules.calls.as_ref().map(|calls| calls.form))
            && let Some(headers) = form.headers()
        {
            let endings = Endings { calls, formatted, takes_prose: optional_calls.is_some() };
            return Ok(messages::answer(self.cfg, form.definition(), headers, header_form.is_some(), endings));
        }

        let prose = optional_calls.map_or(Ok(Symbol::NOTHING), |it| self.prose(it, rules.thinking, calls))?;
        let thought = self.thought(rules.thinking, space);
        let space = Symbol::Lexeme(space);
        let [spaced, exact] = [spaced, exact].map(|choices| self.cfg.any_of(choices));
        let mut choices = vec![vec![thought, space, spaced], vec![thought, space, exact], vec![thought, prose]];
        if !matches!(rules.thinking, Thinking::Open(_)) {
            choices.extend([vec![space, spaced], vec![exact], vec![prose]]);
        }
        Ok(self.cfg.choice(choices))
    }

    fn thought(&mut self, thinking: Thinking, space: Pattern) -> Symbol {
        let patterns = &mut self.cfg.patterns;
        let parts = match thinking {
            Thinking::Unexpected | Thinking::InHeader(_) => return Symbol::NOTHING,
            Thinking::Open([_, closer]) => vec![Pattern::ANY, patterns.literal(closer)],
            Thinking::Possible([opener, closer]) => {
                vec![space, patterns.literal(opener), Pattern::ANY, patterns.literal(closer)]
            }
        };
        Symbol::Lazy(patterns.concat(&parts))
    }

    fn count(&mut self, bytes: usize) -> Outcome<()> {
        self.bytes += bytes;
        if self.bytes > MAX_BYTES {
            return Err(Fault::Exhausted(format!("it is over the limit of {} MiB", MAX_BYTES >> 20)));
        }
        Ok(())
    }

    fn json(&mut self, schema: &Value, options: Options) -> Outcome<Symbol> {
        self.count(schema.to_string().len())?;
        let (symbol, unenforced) = schema::compile(self.cfg, schema, options)?;
        self.unenforced.extend(unenforced);
        Ok(symbol)
    }

    /// With `is_escaped`, the texts are written as they would be inside a JSON string.
    fn format(&mut self, format: &Format, is_escaped: bool) -> Outcome<Symbol> {
        let pattern = match format {
            Format::Json { .. } if is_escaped => return Err(Fault::Unenforceable("it is JSON inside JSON".into())),
            Format::Json { schema, is_strict } => {
                return self.json(schema, Options { is_strict: *is_strict, arguments: None });
            }
            Format::Lark(source) => {
                self.count(source.len())?;
                return notation::compile(self.cfg, source, is_escaped);
            }
            Format::Regex(source) => {
                self.count(source.len())?;
                self.cfg.patterns.regex(source)?
            }
            Format::Choice(texts) => {
                self.count(texts.iter().map(|text| text.len() + 1).sum())?;
                let texts: Vec<_> = texts.iter().map(|text| self.cfg.patterns.literal(text)).collect();
                self.cfg.patterns.or(&texts)
            }
        };
        let pattern = if is_escaped { self.cfg.patterns.escape(pattern)? } else { pattern };
        self.cfg.patterns.is_void(pattern)?;
        Ok(Symbol::Lexeme(pattern))
    }

    /// All that follows the form's opener.
    fn calls(&mut self, rules: &CallRules<'a>) -> Outcome<Symbol> {
        let Definition { spelling, sorts_keys, .. } = *rules.form.definition();
        let Spelling { first, between, last, syntax, after_arguments, .. } = spelling;
        // Between tags, any text is a string.
        let any = match syntax {
            Syntax::Tagged(_) => json!({"additionalProperties": {"type": "string"}}),
            Syntax::Json | Syntax::Delimited(_) | Syntax::Keywords => json!({}),
        };
        let any = self.json(&any, Options { is_strict: true, arguments: Some(syntax) })?;
        let mut choices = Vec::new();
        for &tool in &rules.tools {
            self.part = Part::Tool(tool);
            let arguments = match &tool.custom {
                Some(custom) => self.custom_input(custom.format.as_ref(), syntax)?,
                None if rules.is_forced || tool.is_strict => {
                    let mut parameters = tool.parameters.clone();
                    crate::json::round(&mut parameters);
                    if sorts_keys {
                        parameters.sort_all_objects();
                    }
                    self.json(&parameters, Options { is_strict: tool.is_strict, arguments: Some(syntax) })?
                }
                None => any,
            };
            self.parts.push((self.part, arguments));
            let heads =
                spelling.heads_of(&tool.name).iter().map(|head| self.head(head)).collect::<Outcome<Vec<_>>>()?;
            choices.push(vec![Symbol::Lexeme(self.cfg.patterns.or(&heads)), arguments]);
        }
        self.part = Part::Calls;
        let call = self.cfg.choice(choices);
        let [start, next, end] = [&[first][..], &[after_arguments, between], &[after_arguments, last]]
            .map(|parts| self.cfg.literal(&parts.concat()));
        let next = self.cfg.sequence(&[next, call]);
        let more = self.cfg.repeat(next, 0, Some(rules.most.saturating_sub(1) as u32));
        Ok(self.cfg.sequence(&[start, call, more, end]))
    }

    /// The texts of a call's head, with its number between them.
    fn head(&mut self, texts: &[String]) -> Outcome<Pattern> {
        let patterns = &mut self.cfg.patterns;
        let mut parts = Vec::new();
        for text in texts {
            if !parts.is_empty() {
                parts.push(patterns.regex("[0-9]{1,6}")?);
            }
            parts.push(patterns.literal(text));
        }
        Ok(patterns.concat(&parts))
    }

    /// The arguments of a custom tool. Its input is left free if its grammar cannot be compiled.
    fn custom_input(&mut self, format: Option<&Format>, syntax: Syntax) -> Outcome<Symbol> {
        let level = if matches!(syntax, Syntax::Tagged(_)) { Level::Tagged(Types::STRING) } else { Level::Inner };
        let style = Style { syntax, level, is_in_set: false };
        let mut input = self.input(Pattern::ANY, style)?;
        if let Some(format) = format {
            let held = self.held_input(format, style).and_then(|held| {
                let productive = self.cfg.productive_rules()?;
                Ok(self.cfg.has_text(held, &productive)?.then_some(held))
            });
            match held {
                Ok(Some(held)) => input = held,
                Ok(None) | Err(Fault::Invalid(_) | Fault::Unenforceable(_)) => drop(self.unenforced.insert("grammar")),
                Err(fault @ Fault::Exhausted(_)) => return Err(fault),
            }
        }
        let object = Style { level: Level::Arguments, ..style };
        let json = Signs::new(self.cfg)?;
        let Signs { open_object, colon, close_object, .. } = object.signs(self.cfg, json)?;
        let key = Symbol::Lexeme(object.key(&mut self.cfg.patterns, Tool::INPUT)?);
        Ok(self.cfg.sequence(&[open_object, key, colon, input, close_object]))
    }

    /// A custom tool's input that fits `format`, as a string.
    fn held_input(&mut self, format: &Format, style: Style) -> Outcome<Symbol> {
        if matches!(style.syntax, Syntax::Json | Syntax::Keywords) {
            let parts = [self.cfg.literal("\""), self.format(format, true)?, self.cfg.literal("\"")];
            return Ok(self.cfg.sequence(&parts));
        }
        // Only a pattern can be kept clear of what ends raw text.
        let Symbol::Lexeme(texts) = self.format(format, false)? else {
            return Err(Fault::Unenforceable("it is recursive".into()));
        };
        self.input(texts, style)
    }

    fn input(&mut self, texts: Pattern, style: Style) -> Outcome<Symbol> {
        let string = style.string(&mut self.cfg.patterns, texts)?;
        Ok(Symbol::Lexeme(style.closed(&mut self.cfg.patterns, string)))
    }

    /// Prose, which turns into `calls` at the first of the form's openers.
    fn prose(&mut self, rules: &CallRules<'_>, thinking: Thinking, calls: Symbol) -> Outcome<Symbol> {
        let form = rules.form.definition();
        let patterns = &mut self.cfg.patterns;
        // What is read as thinking, or as a call with no opener, must not pass for prose.
        let mut starts = Vec::new();
        if let Thinking::Possible([opener, _]) = thinking {
            starts.push(patterns.literal(opener));
        }
        match form.bare_start {
            Some(BareStart::Object) => starts.push(patterns.literal("{")),
            Some(BareStart::Name) => {
                let names: Vec<_> = rules.tools.iter().map(|tool| patterns.literal(&tool.name)).collect();
                let namespace = patterns.literal(NAMESPACE);
                let parts = [patterns.repeat(namespace, 0, Some(1)), patterns.or(&names), patterns.regex(r"\s*\{")?];
                starts.push(patterns.concat(&parts));
            }
            None => {}
        }
        let excluded = [patterns.regex(r"\s*")?, patterns.or(&starts), Pattern::ANY];
        let excluded = patterns.concat(&excluded);
        let prose = patterns.meet(&[], &[excluded]);
        let openers: Vec<_> = form.openers.iter().map(|opener| patterns.literal(opener)).collect();
        let lead = [prose, patterns.or(&openers)];
        let lead = Symbol::Lazy(patterns.concat(&lead));
        Ok(self.cfg.choice(vec![vec![Symbol::Lexeme(prose)], vec![lead, calls]]))
    }
}

//! What an answer must be, written in llguidance's dialect of Lark.

use serde_json::{Value, json};

use super::schema;
use crate::form::Spelling;
use crate::{Error, Form, Result, Thinking, Tool};

/// Of all of a request's schemas together, as compact JSON.
const MAX_SCHEMA_BYTES: usize = 256 << 10;

/// What an answer must be. Thinking before it is free.
pub struct Rules<'a> {
    /// As the prompt left it.
    pub thinking: Thinking,
    /// What an answer that is not a call must fit.
    pub schema: Option<&'a Value>,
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
    pub(super) fn to_lark(&self) -> Result<String> {
        let mut lark = Lark::default();
        // A call that is only being thought about must not start the rules for calls.
        let prose = match self.thinking {
            Thinking::Possible([opener, _]) => format!("ANY & ~(SPACE? {} ANY)", literal(opener)),
            Thinking::Unexpected | Thinking::Open(_) => "ANY".into(),
        };
        lark.rule("PROSE", prose);
        let thought = match self.thinking {
            Thinking::Unexpected => "",
            Thinking::Open([_, closer]) => lark.rule("thought[lazy]", format!("ANY {}", literal(closer))),
            Thinking::Possible([opener, closer]) => {
                lark.rule("thought[lazy]", format!("SPACE? {} ANY {}", literal(opener), literal(closer)));
                "thought?"
            }
        };
        let mut answers = Vec::new();
        if let Some(calls) = &self.calls {
            answers.push(lark.calls(calls, self.schema.is_none() && !calls.is_forced)?);
        }
        if let Some(schema) = self.schema.filter(|_| self.calls.as_ref().is_none_or(|calls| !calls.is_forced)) {
            answers.push(format!("SPACE? {}", lark.json(schema, false)?));
        }
        lark.rule("start", format!("{thought} ({})", answers.join(" | ")));
        // A model that could not end its white space would never get to the answer.
        Ok(lark.text + "SPACE: /[ \\n]{1,2}/\nANY: /(?s:.*)/\n")
    }
}

#[derive(Default)]
struct Lark {
    text: String,
    schemas: usize,
    schema_bytes: usize,
}

impl Lark {
    /// Gives the rule's name.
    fn rule<'a>(&mut self, head: &'a str, body: String) -> &'a str {
        self.text += &format!("{head}: {body}\n");
        head.trim_end_matches("[lazy]")
    }

    /// Each schema is a document of its own, so that its references keep their meaning.
    fn json(&mut self, schema: &Value, is_arguments: bool) -> Result<String> {
        self.schema_bytes += schema.to_string().len();
        if self.schema_bytes > MAX_SCHEMA_BYTES {
            return Err(Error::Schema(format!("it is over the limit of {} KiB", MAX_SCHEMA_BYTES >> 10)));
        }
        self.schemas += 1;
        let name = format!("json{}", self.schemas);
        self.rule(&name, format!("%json {}", schema::prepare(schema, is_arguments)?));
        Ok(name)
    }

    /// Gives an expression for the calls, and for prose before them or in their place if `takes_prose`.
    fn calls(&mut self, rules: &CallRules<'_>, takes_prose: bool) -> Result<String> {
        let Spelling { opener, first, between, last, before_name, before_arguments, after_arguments } =
            rules.form.spelling();
        let mut choices = Vec::new();
        for tool in &rules.tools {
            let any = json!({"additionalProperties": true});
            let arguments = self.json(if rules.is_forced || tool.is_strict { &tool.parameters } else { &any }, true)?;
            choices.push(format!("{} {arguments}", literal(&format!("{}{before_arguments}", tool.name))));
        }
        self.rule("call", choices.join(" | "));
        let more = literal(&[after_arguments, between, before_name].concat());
        let more = if rules.most > 1 { format!("({more} call){{0,{}}}", rules.most - 1) } else { String::new() };
        let rest = format!("call {more} {}", literal(&[after_arguments, last].concat()));
        if !takes_prose {
            return Ok(format!("SPACE? {} {rest}", literal(&[opener, first, before_name].concat())));
        }
        // Where calls have no opener, the start of one stands for it.
        let (trigger, after) = match opener {
            "" => (before_name, String::new()),
            _ => (opener, literal(&[first, before_name].concat())),
        };
        self.rule("prose", "PROSE".into());
        self.rule("lead[lazy]", format!("PROSE {}", literal(trigger)));
        Ok(format!("prose | lead {after} {rest}"))
    }
}

/// Lark's strings are JSON's, but may not be empty.
fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}

//! What an answer must be, written in llguidance's dialect of Lark.

use std::collections::HashMap;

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
    pub(super) fn to_lark(&self) -> Result<Lark> {
        let mut lark = Lark::default();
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
            answers.push(lark.calls(calls)?);
            if self.schema.is_none() && !calls.is_forced {
                answers.push(lark.prose(calls.form, self.thinking));
            }
        }
        if let Some(schema) = self.schema.filter(|_| self.calls.as_ref().is_none_or(|calls| !calls.is_forced)) {
            answers.push(format!("SPACE? {}", lark.json(schema, false)?));
        }
        lark.rule("start", format!("{thought} ({})", answers.join(" | ")));
        // A model that could not end its white space would never get to the answer.
        lark.rule("SPACE", r"/[ \n]{1,2}/".into());
        lark.rule("ANY", "/(?s:.*)/".into());
        Ok(lark)
    }
}

#[derive(Default)]
pub struct Lark {
    /// One on each line.
    pub rules: Vec<String>,
    /// The name of the tool whose schema is on each line, counted from one.
    pub tools: HashMap<usize, String>,
    schema_bytes: usize,
}

impl Lark {
    /// Gives the rule's name.
    fn rule<'a>(&mut self, head: &'a str, body: String) -> &'a str {
        self.rules.push(format!("{head}: {body}"));
        head.trim_end_matches("[lazy]")
    }

    /// Each schema is a document of its own, so that its references keep their meaning.
    fn json(&mut self, schema: &Value, is_arguments: bool) -> Result<String> {
        self.schema_bytes += schema.to_string().len();
        if self.schema_bytes > MAX_SCHEMA_BYTES {
            return Err(Error::Schema(format!("it is over the limit of {} KiB", MAX_SCHEMA_BYTES >> 10)));
        }
        let name = format!("json{}", self.rules.len());
        self.rule(&name, format!("%json {}", schema::prepare(schema, is_arguments)?));
        Ok(name)
    }

    /// Gives an expression for an answer that is only calls.
    fn calls(&mut self, rules: &CallRules<'_>) -> Result<String> {
        let Spelling { opener, first, between, last, before_name, before_arguments, after_arguments } =
            rules.form.spelling();
        let mut choices = Vec::new();
        for tool in &rules.tools {
            let any = json!({"additionalProperties": true});
            let arguments = self.json(if rules.is_forced || tool.is_strict { &tool.parameters } else { &any }, true)?;
            self.tools.insert(self.rules.len(), tool.name.clone());
            choices.push(format!("{} {arguments}", literal(&format!("{}{before_arguments}", tool.name))));
        }
        self.rule("call", choices.join(" | "));
        let more = literal(&[after_arguments, between, before_name].concat());
        let more = if rules.most > 1 { format!("({more} call){{0,{}}}", rules.most - 1) } else { String::new() };
        let [start, end] = [[first, before_name], [after_arguments, last]].map(|parts| literal(&parts.concat()));
        self.rule("calls", format!("{start} call {more} {end}"));
        Ok(format!("SPACE? {} calls", literal(opener)))
    }

    /// Gives an expression for prose, which turns into calls at the first of the form's openers.
    fn prose(&mut self, form: Form, thinking: Thinking) -> String {
        // What is read as thinking, or as a call with no opener, must not pass for prose.
        let thought = if let Thinking::Possible([opener, _]) = thinking { Some(opener) } else { None };
        let starts = thought.into_iter().chain((form == Form::Llama).then_some("{"));
        let exclusions: String = starts.map(|start| format!(r" & ~(/\s*/ {} ANY)", literal(start))).collect();
        let openers: Vec<_> = form.openers().iter().map(|opener| literal(opener)).collect();
        self.rule("PROSE", format!("ANY{exclusions}"));
        self.rule("lead[lazy]", format!("PROSE ({})", openers.join(" | ")));
        "PROSE | lead calls".into()
    }
}

/// Lark's strings are JSON's, but may not be empty.
fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}

//! Holds an answer to a format or to calls, a token at a time.
//!
//! Schemas, regular expressions and users' grammars are all compiled here, within limits of time and size, to one
//! context-free grammar. llguidance's parser then works out which tokens may come next.
//!
//! A grammar sees the very text that the answer's readers do, with the markers of calls and thinking spelled out. So
//! whatever it lets through is read as what it was meant for.

mod automaton;
mod budget;
mod cfg;
mod constraint;
mod format;
mod lower;
mod messages;
mod meter;
mod notation;
mod parser;
mod pattern;
mod regex;
mod rules;
mod schema;
mod sets;
mod vocabulary;
mod width;

use std::sync::Arc;

use serde_json::Value;

use self::budget::ThinkingBudget;
use self::cfg::Cfg;
pub use self::constraint::Constraint;
pub use self::format::Format;
use self::meter::Meter;
use self::parser::Parser;
pub use self::rules::{CallRules, Rules};
use self::vocabulary::Vocabulary;
use crate::{Error, Form, Result, Thinking, Tokenizer, sandbox};

/// Compiles grammars for one vocabulary. Making one goes through all of that, so it is kept.
#[derive(Clone)]
pub struct Grammars(Arc<Vocabulary>);

impl Grammars {
    /// For a model with `form`, and logits of width `vocabulary`. A finished answer ends at one of `stop_tokens`.
    pub fn new(tokenizer: &Tokenizer, form: Form, vocabulary: usize, stop_tokens: &[u32]) -> Result<Self> {
        Vocabulary::of(tokenizer, form, vocabulary, stop_tokens).map(Arc::new).map(Self)
    }

    /// Refuses a strict schema as [`Self::compile`] would, with no model at hand.
    pub fn check_schema(schema: &Value) -> Result<()> {
        let format = Format::Json { schema: schema.clone(), is_strict: true };
        let rules = Rules { thinking: Thinking::Unexpected, thinking_budget: None, format: Some(&format), calls: None };
        Self(Arc::new(Vocabulary::of_bytes()?)).compile(&rules).map(drop)
    }

    /// Refuses rules that are malformed or too large, that nothing fits, or that are strict and cannot be enforced whole.
    pub fn compile(&self, rules: &Rules<'_>) -> Result<Constraint> {
        let budget = rules.thinking_budget.map(|tokens| ThinkingBudget::new(rules.thinking, tokens));
        let mut constraint = Constraint { vocabulary: self.0.clone(), parser: None, budget, unenforced: Vec::new() };
        if rules.format.is_none() && rules.calls.is_none() {
            return Ok(constraint);
        }
        sandbox::run(
            |reason| Error::Schema(format!("the grammar could not be compiled: {reason}")),
            || {
                let meter = Meter::start();
                let mut cfg = Cfg::new(&meter);
                let start;
                (start, constraint.unenforced) = rules.write(&mut cfg)?;
                let parser =
                    lower::lower(&mut cfg, start).and_then(|lowered| Parser::new(&self.0, lowered, cfg.sets, &meter));
                constraint.parser = Some(parser.map_err(|fault| rules.error(fault.into_reason()))?);
                Ok(constraint)
            },
        )
    }
}

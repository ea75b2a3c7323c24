//! Holds an answer to a schema or to calls, a token at a time, with llguidance.
//!
//! A grammar sees the very text that the answer's readers do, with the markers of calls and thinking spelled out. So
//! whatever it lets through is read as what it was meant for.

mod format;
mod lark;
mod schema;

use std::fmt;
use std::panic::UnwindSafe;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, panic_utils};
use serde_json::Value;

pub use self::format::Format;
pub use self::lark::{CallRules, Rules};
use crate::{Error, Result, Thinking, Tokenizer, sandbox};

/// Compiles grammars for one vocabulary. Making one goes through all of that, so it is kept.
#[derive(Clone)]
pub struct Grammars(Arc<ParserFactory>);

impl Grammars {
    /// For logits of width `vocabulary`. A finished answer is followed by one of `stop_tokens`.
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize, stop_tokens: &[u32]) -> Result<Self> {
        let stop_tokens: Vec<u32> = stop_tokens.iter().copied().filter(|&id| (id as usize) < vocabulary).collect();
        let &first_stop = stop_tokens
            .first()
            .ok_or_else(|| Error::Schema("this model has no stop token to end the answer".into()))?;
        let markers = tokenizer.markers(true);
        // A token with no bytes is never allowed. llguidance keeps a byte for itself that UTF-8 never uses.
        let bytes = |id: u32| {
            let is_text =
                !stop_tokens.contains(&id) && (markers.contains(&id) || tokenizer.visible_token(id).is_some());
            let bytes = if is_text { tokenizer.token_bytes(id)? } else { Vec::new() };
            Ok(if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) { Vec::new() } else { bytes })
        };
        let words = (0..vocabulary as u32).map(bytes).collect::<Result<Vec<_>>>()?;
        Self::over(|| {
            let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, first_stop), &words);
            Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&stop_tokens)))
        })
    }

    /// Refuses a schema as [`Self::compile`] would, with no model at hand.
    pub fn check_schema(schema: &Value) -> Result<()> {
        let rules = Rules { thinking: Thinking::Unexpected, schema: Some(schema), calls: None };
        Self::over(ApproximateTokEnv::single_byte_env)?.compile(&rules).map(drop)
    }

    fn over(tokens: impl FnOnce() -> TokEnv + UnwindSafe) -> Result<Self> {
        let factory = panic_utils::catch_unwind(|| ParserFactory::new_simple(&tokens()));
        let mut factory = factory.map_err(|cause| Error::Tokenizer(summary(&cause)))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(Arc::new(factory)))
    }

    /// Refuses a schema that is too large, that nothing fits, or that has a keyword which cannot be enforced.
    pub fn compile(&self, rules: &Rules<'_>) -> Result<Constraint> {
        let (factory, lark) = (self.0.clone(), rules.to_lark()?);
        sandbox::run(Error::Schema, move || {
            let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark.rules.join("\n"))));
            let Err(cause) = matcher.compute_mask() else { return Ok(Constraint(matcher)) };
            let line = cause.to_string().strip_prefix("at ").and_then(|placed| placed.split_once('(')?.0.parse().ok());
            let tool = line.and_then(|line| lark.tools.get(&line)).map(|name| format!(", in the tool `{name}`"));
            Err(Error::Schema(summary(&cause) + &tool.unwrap_or_default()))
        })
    }
}

/// Where one answer stands in its grammar.
pub struct Constraint(Matcher);

impl Constraint {
    /// Sets a bit for each token that may come next, and clears the others.
    pub fn allow(&mut self, mask: &mut [u32]) -> Result<(), String> {
        let allowed = self.0.compute_mask_or_eos().map_err(|cause| summary(&cause))?;
        mask.copy_from_slice(&allowed.as_slice()[..mask.len()]);
        Ok(())
    }

    /// Takes a token that was allowed.
    pub fn advance(&mut self, token: u32) -> Result<(), String> {
        self.0.consume_token(token).map_err(|cause| summary(&cause))
    }
}

impl Clone for Constraint {
    /// A shallow copy would share the limit on its lexer's states.
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Constraint").finish_non_exhaustive()
    }
}

/// llguidance's complaint, without the place in our grammar, the excerpt of it, and advice on options of its own.
fn summary(cause: &impl fmt::Display) -> String {
    const REWORDED: [(&str, &str); 3] = [
        ("NoExtension", "nothing fits it"),
        ("coerce_one_of", "the choices of a `oneOf` may overlap; use `anyOf`"),
        ("lexer_fuel", "its patterns are too complex"),
    ];
    let message = cause.to_string();
    let line = message.lines().next().unwrap_or_default();
    let line = line.strip_prefix("at ").and_then(|placed| placed.split_once(": ")).map_or(line, |(_, rest)| rest);
    let line = REWORDED.iter().find(|(sign, _)| line.contains(sign)).map_or(line, |(_, plain)| plain);
    // A pattern's fault comes last, after a drawing of its place.
    let fault = message.lines().find_map(|line| line.strip_prefix("error:")).unwrap_or_default();
    format!("{:.200}{fault:.100}", line.trim_start_matches("failed to compile JSON schema: "))
}

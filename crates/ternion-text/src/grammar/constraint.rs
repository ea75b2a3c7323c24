//! What one answer may do next.

use std::fmt;
use std::sync::Arc;

use super::budget::ThinkingBudget;
use super::parser::Parser;
use super::vocabulary::Vocabulary;

/// Where one answer stands in its rules.
#[derive(Clone)]
pub struct Constraint {
    pub(super) vocabulary: Arc<Vocabulary>,
    pub(super) parser: Option<Parser>,
    pub(super) budget: Option<ThinkingBudget>,
    pub(super) unenforced: Vec<String>,
}

impl Constraint {
    /// The keywords of lenient schemas that the answer is not held to, and `grammar` for a custom tool's, in order.
    pub fn unenforced(&self) -> &[String] {
        &self.unenforced
    }

    /// Sets a bit for each token that may come next, and clears the others. False means that any may, with no mask.
    pub fn allow(&mut self, mask: &mut [u32]) -> Result<bool, String> {
        let spent = self.budget.as_ref().filter(|budget| budget.is_spent());
        match &mut self.parser {
            Some(parser) => parser.allow(&self.vocabulary, mask)?,
            None if spent.is_some() => mask.fill(u32::MAX),
            None => return Ok(false),
        }
        if let Some(budget) = spent {
            budget.narrow(&self.vocabulary, mask);
        }
        Ok(true)
    }

    /// Takes a token that was allowed.
    pub fn advance(&mut self, token: u32) -> Result<(), String> {
        if let Some(budget) = &mut self.budget {
            budget.advance(self.vocabulary.bytes(token));
        }
        self.parser.as_mut().map_or(Ok(()), |parser| parser.advance(&self.vocabulary, token))
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Constraint").finish_non_exhaustive()
    }
}

//! Gives a template the `reasoning_effort` that is nearest to the one asked for, of those that it takes.

use std::sync::OnceLock;

use super::ChatTemplate;
use crate::{Conversation, Message};

const VARIABLE: &str = "reasoning_effort";
const LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// The first level that every model with efforts knows.
const LOW: usize = 2;
const MEDIUM: usize = 3;

/// Which levels a template takes: with thinking left to it, switched off, and switched on.
#[derive(Debug, Default)]
pub struct Efforts([OnceLock<[bool; LEVELS.len()]>; 3]);

impl ChatTemplate {
    pub(super) fn adapt_effort(&self, conversation: &mut Conversation) {
        let known = self.evident_form().definition().efforts;
        if !self.source.contains(VARIABLE) && known.is_empty() {
            return;
        }
        let is_named =
            |level: usize| ['"', '\''].iter().any(|q| self.source.contains(&format!("{q}{}{q}", LEVELS[level])));
        let has_switch = || {
            self.source.contains("enable_thinking")
                || self.try_effort(Some(false), None) != self.try_effort(Some(true), None)
        };
        let wanted = match conversation.variables.get(VARIABLE) {
            Some(effort) => LEVELS.iter().position(|level| effort == level),
            // A template whose only switch is the effort gets the least that it knows.
            None if conversation.thinking == Some(false) && !has_switch() => {
                (0..LOW).find(|&it| is_named(it)).or(Some(LOW))
            }
            // Mistral Small 4 thinks only with an effort, and by default has none.
            None if conversation.thinking == Some(true) && is_named(0) && !has_switch() => {
                (self.try_effort(Some(true), None) == self.try_effort(Some(true), Some(LEVELS[0]))).then_some(MEDIUM)
            }
            None => None,
        };
        let Some(wanted) = wanted else { return };
        let thinking = conversation.thinking;
        let is_known = |level| known.is_empty() || known.contains(&level);
        let taken = self.efforts.0[thinking.map_or(0, |is_on| 1 + usize::from(is_on))]
            .get_or_init(|| LEVELS.map(|level| is_known(level) && self.try_effort(thinking, Some(level)).is_some()));
        // Some thinking is never answered with none, and of two that are as near, the higher one wins.
        let distance = |level: &usize| (*level == 0 && wanted > 0, level.abs_diff(wanted), *level < wanted);
        match (0..LEVELS.len()).filter(|&level| taken[level]).min_by_key(distance) {
            Some(nearest) => conversation.variables.insert(VARIABLE.into(), LEVELS[nearest].into()),
            // It has words of its own, so it gets its default.
            None if self.try_effort(thinking, None).is_some() => conversation.variables.shift_remove(VARIABLE),
            None => None,
        };
    }

    fn try_effort(&self, thinking: Option<bool>, level: Option<&str>) -> Option<String> {
        let variables = level.map(|level| (VARIABLE.into(), level.into())).into_iter().collect();
        self.render(&Conversation { thinking, variables, ..vec![Message::new("user", "Hello")].into() }, true).ok()
    }
}

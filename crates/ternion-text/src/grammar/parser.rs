//! Where one answer stands in its grammar.

use std::fmt::Display;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use llguidance::api::ParserLimits;
use llguidance::{Logger, Matcher};

use super::lower::{Lowered, SET_CAPTURE};
use super::meter::{Fault, Meter, Outcome};
use super::sets::{Items, Sets};
use super::vocabulary::Vocabulary;

/// Of items with one another, for one mask: several seconds' worth, so that even the worst grammar lets go of its thread.
const MASK_COMPARISONS: u64 = 20_000_000_000;
/// An ambiguous grammar's rows grow wider than it predicts.
const LEAST_WIDTH: u64 = 1_000;

pub struct Parser {
    /// Copied from `fresh` when it is first used, so that answers which wait for their turn take no memory.
    matcher: Option<Matcher>,
    /// As it was before the first token.
    fresh: Arc<Matcher>,
    /// Those that the matcher has taken.
    tokens: Vec<u32>,
    /// Given if the grammar has any.
    sets: Option<Sets>,
}

impl Parser {
    /// Makes the first mask too, which refuses most grammars whose masks would be slow.
    pub fn new(vocabulary: &Vocabulary, lowered: Lowered, sets: Vec<Option<Items>>, meter: &Meter) -> Outcome<Self> {
        let step_max_items = MASK_COMPARISONS / (lowered.width as u64).max(LEAST_WIDTH);
        let limits = ParserLimits { step_max_items: step_max_items as usize, ..vocabulary.factory.limits().clone() };
        let parser = vocabulary.factory.create_parser_from_init_ext(
            lowered.grammar,
            Logger::new(0, 0),
            Default::default(),
            limits,
        );
        let unstarted = Matcher::new(parser);
        let matcher = loop {
            meter.check()?;
            let mut matcher = unstarted.deep_clone().into_cancellable();
            let mask = mask_within(&mut matcher, meter.time_to_next_check());
            if !matcher.is_cancelled() {
                break mask.map(|()| matcher).map_err(Fault::Exhausted)?;
            }
        };
        let sets = (!sets.is_empty()).then(|| Sets::new(sets));
        Ok(Self { fresh: Arc::new(matcher), matcher: None, tokens: Vec::new(), sets })
    }

    pub fn allow(&mut self, vocabulary: &Vocabulary, mask: &mut [u32]) -> Result<(), String> {
        let allowed = self.run(Matcher::compute_mask_or_eos)?;
        mask.copy_from_slice(&allowed.as_slice()[..mask.len()]);
        if let Some(sets) = &self.sets {
            let suspects = sets.is_only_at_signs().then_some(&vocabulary.signs[..]);
            if !vocabulary.narrow_among(mask, suspects, |bytes| sets.takes(bytes)) {
                return Err("an array with `uniqueItems` could only go on with an item that it already has".into());
            }
        }
        Ok(())
    }

    pub fn advance(&mut self, vocabulary: &Vocabulary, token: u32) -> Result<(), String> {
        if self.sets.is_none() {
            return self.consume(token);
        }
        // A byte at a time, to learn which bracket opens a set.
        for &byte in vocabulary.bytes(token) {
            let known = self.matcher().captures().len();
            self.consume(vocabulary.byte_token(byte))?;
            let captures = self.matcher.iter().flat_map(|matcher| &matcher.captures()[known..]);
            let opened = captures.filter_map(|(name, _)| name.strip_prefix(SET_CAPTURE)?.parse().ok());
            self.sets.as_mut().expect("it was checked above").push(byte, opened);
        }
        Ok(())
    }

    fn matcher(&mut self) -> &mut Matcher {
        self.matcher.get_or_insert_with(|| self.fresh.deep_clone())
    }

    fn consume(&mut self, token: u32) -> Result<(), String> {
        self.run(|matcher| matcher.consume_token(token))?;
        self.tokens.push(token);
        Ok(())
    }

    /// The lexer keeps every state that any mask has led to, and fails when they are too many. A matcher that is given
    /// the same tokens again has only those that the answer went through.
    fn run<T, E: Display>(&mut self, operation: impl Fn(&mut Matcher) -> Result<T, E>) -> Result<T, String> {
        if let Ok(result) = operation(self.matcher()) {
            return Ok(result);
        }
        let matcher = self.matcher.insert(self.fresh.deep_clone());
        matcher.consume_tokens(&self.tokens).map_err(|cause| summary(&cause))?;
        operation(matcher).map_err(|cause| summary(&cause))
    }
}

impl Clone for Parser {
    /// A shallow copy of the matcher would share the limit on its lexer's states.
    fn clone(&self) -> Self {
        Self {
            matcher: self.matcher.as_ref().map(Matcher::deep_clone),
            fresh: self.fresh.clone(),
            tokens: self.tokens.clone(),
            sets: self.sets.clone(),
        }
    }
}

/// Cancels `matcher` if its mask takes longer than `time`.
fn mask_within(matcher: &mut Matcher, time: Duration) -> Result<(), String> {
    let handle = matcher.cancellation_handle();
    let (finished, wait) = mpsc::channel();
    thread::scope(|scope| {
        let watch =
            move || wait.recv_timeout(time).unwrap_or_else(|_| handle.iter().for_each(|handle| handle.cancel()));
        thread::Builder::new().spawn_scoped(scope, watch).map_err(|cause| cause.to_string())?;
        let mask = matcher.compute_mask_or_eos();
        finished.send(()).ok();
        mask.map(drop).map_err(|cause| summary(&cause))
    })
}

/// llguidance's complaint, without its dumps and its advice on options of its own.
pub fn summary(cause: &impl Display) -> String {
    let message = cause.to_string();
    let line = message.lines().next().unwrap_or_default();
    if line.contains("NoExtension") {
        "no token of this model fits it".into()
    } else if line.contains("fuel") || line.contains("too many") {
        "its patterns are too complex".into()
    } else if line.contains("Too many items") {
        "it is too ambiguous".into()
    } else {
        format!("{line:.200}")
    }
}

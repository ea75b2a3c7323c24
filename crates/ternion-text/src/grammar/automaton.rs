//! Questions about one pattern, answered with its derivatives and a bounded amount of work.

use std::collections::HashMap;

use llguidance::derivre::ExprRef;
use llguidance::derivre::raw::{DerivCache, ExprSet, RelevanceCache};

use super::meter::{Fault, Meter, Outcome};

/// derivre's units of work for one search. Each takes about 100 ns.
const SEARCH_FUEL: u64 = 1_500_000;
/// Those for one question.
const QUESTION_FUEL: u64 = 2_000_000;
/// The states that one count of texts may go through.
const MAX_VISITS: usize = 20_000;

/// What is left of a pattern after some bytes.
pub type State = ExprRef;

#[derive(Clone)]
pub struct Automaton {
    pub start: State,
    expressions: ExprSet,
    derivatives: DerivCache,
    searches: RelevanceCache,
}

pub fn too_complex() -> Fault {
    Fault::Unenforceable("its patterns are too complex".into())
}

impl Automaton {
    pub fn new(expressions: ExprSet, start: State) -> Self {
        Self { start, expressions, derivatives: DerivCache::new(), searches: RelevanceCache::new() }
    }

    /// The work so far, which its memory grows with.
    pub fn cost(&self) -> u64 {
        self.expressions.cost()
    }

    pub fn step(&mut self, state: State, byte: u8) -> State {
        self.derivatives.derivative(&mut self.expressions, state, byte)
    }

    pub fn accepts(&self, state: State) -> bool {
        self.expressions.is_nullable(state)
    }

    pub fn matches(&mut self, text: &str, meter: &Meter) -> Outcome<bool> {
        let mut state = self.start;
        for byte in text.bytes() {
            meter.check()?;
            if self.cost() > QUESTION_FUEL {
                return Err(too_complex());
            }
            state = self.step(state, byte);
            if state == State::NO_MATCH {
                break;
            }
        }
        Ok(self.accepts(state))
    }

    pub fn is_void(&mut self, meter: &Meter) -> Outcome<bool> {
        if !self.is_alive(self.start)? {
            return Ok(true);
        }
        // llguidance searches from each first byte too, with no limit.
        for byte in 0..=u8::MAX {
            meter.check()?;
            let next = self.step(self.start, byte);
            self.is_alive(next)?;
            if self.cost() > QUESTION_FUEL {
                return Err(too_complex());
            }
        }
        Ok(false)
    }

    /// Whether more than `count` texts are sure to lead from `state` to a match.
    pub fn has_more_than(&mut self, state: State, count: usize) -> bool {
        // Each of a level's ways leads to a text of its own.
        let mut level = HashMap::from([(state, 1_usize)]);
        let mut ended = 0;
        let mut visits = 0;
        let most_cost = self.cost() + QUESTION_FUEL;
        while !level.is_empty() {
            let mut next_level = HashMap::new();
            let mut going = 0;
            for (state, ways) in level {
                visits += 1;
                ended += if self.accepts(state) { ways } else { 0 };
                for byte in 0..=u8::MAX {
                    if visits > MAX_VISITS || self.cost() > most_cost {
                        return false;
                    }
                    let next = self.step(state, byte);
                    if self.is_alive(next).unwrap_or(false) {
                        *next_level.entry(next).or_default() += ways;
                        going += ways;
                    }
                    if ended + going > count {
                        return true;
                    }
                }
            }
            level = next_level;
        }
        false
    }

    fn is_alive(&mut self, state: State) -> Outcome<bool> {
        if state == State::NO_MATCH {
            return Ok(false);
        }
        self.searches.is_non_empty_limited(&mut self.expressions, state, SEARCH_FUEL).map_err(|_| too_complex())
    }
}

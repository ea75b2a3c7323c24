//! A context-free grammar whose terminals are patterns. Every kind of constraint is compiled to one.

use std::collections::{HashMap, HashSet};

use indexmap::{IndexMap, IndexSet};

use super::meter::{Fault, Meter, Outcome, attempt};
use super::pattern::{Pattern, Patterns};
use super::sets::Items;

/// Some of them will not be used, and llguidance has a lower limit on the rest.
const MAX_RULES: usize = 200_000;
/// How far a rule is followed to make a pattern of it.
const MAX_DEPTH: usize = 2_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Symbol {
    Rule(usize),
    /// The longest text that the pattern matches.
    Lexeme(Pattern),
    /// The shortest one.
    Lazy(Pattern),
    /// The `[` of an array whose items differ, with its place in [`Cfg::sets`].
    Set(usize),
}

impl Symbol {
    pub const NOTHING: Self = Self::Lexeme(Pattern::NOTHING);
    pub const EMPTY: Self = Self::Lexeme(Pattern::EMPTY);
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Rule {
    Choice(Vec<Vec<Symbol>>),
    Repeat(Symbol, u32, Option<u32>),
}

pub struct Cfg<'a> {
    pub patterns: Patterns<'a>,
    pub rules: Vec<Rule>,
    /// What the items of each kind of set can be. It is none if they are too few to fill the set, or if it is unguarded.
    pub sets: Vec<Option<Items>>,
    /// The sets whose items cannot be kept distinct, and which are written like any other array.
    pub unguarded: HashSet<usize>,
    shared: HashMap<Rule, Symbol>,
}

/// The making of one pattern from rules.
#[derive(Default)]
pub struct Flattening {
    /// What the symbols so far became. Any that is here from the start is replaced.
    pub known: HashMap<Symbol, Pattern>,
    /// Set if texts were left out, because of recursion, or let in, because items of a set must differ.
    pub is_inexact: bool,
    /// Set only if texts were left out.
    pub is_partial: bool,
    /// The lexemes and sets that it came to.
    pub leaves: HashSet<Symbol>,
    open: Vec<usize>,
}

impl<'a> Cfg<'a> {
    pub fn new(meter: &'a Meter) -> Self {
        Self {
            patterns: Patterns::new(meter),
            rules: Vec::new(),
            sets: Vec::new(),
            unguarded: HashSet::new(),
            shared: HashMap::new(),
        }
    }

    pub fn check_limits(&self) -> Outcome<()> {
        if self.rules.len() > MAX_RULES {
            return Err(too_large());
        }
        self.patterns.check_limits()
    }

    pub fn literal(&mut self, text: &str) -> Symbol {
        Symbol::Lexeme(self.patterns.literal(text))
    }

    /// A rule that can be named before [`Self::define`] is called for it.
    pub fn declare(&mut self) -> usize {
        self.rules.push(Rule::Choice(Vec::new()));
        self.rules.len() - 1
    }

    pub fn define(&mut self, rule: usize, body: Symbol) {
        self.rules[rule] = Rule::Choice(vec![vec![body]]);
    }

    pub fn sequence(&mut self, parts: &[Symbol]) -> Symbol {
        self.choice(vec![parts.into()])
    }

    pub fn choice(&mut self, mut choices: Vec<Vec<Symbol>>) -> Symbol {
        choices.retain(|parts| !parts.contains(&Symbol::NOTHING));
        choices.iter_mut().for_each(|parts| parts.retain(|&part| part != Symbol::EMPTY));
        match &choices[..] {
            [] => Symbol::NOTHING,
            [only] if only.len() < 2 => only.first().copied().unwrap_or(Symbol::EMPTY),
            _ => self.share(Rule::Choice(choices)),
        }
    }

    /// Like [`Self::choice`], but choices that begin alike share their beginning, so the parser follows it once.
    pub fn factored(&mut self, choices: &[&[Symbol]]) -> Symbol {
        let mut by_first = IndexMap::<_, Vec<_>>::new();
        for parts in choices {
            let (first, rest) = parts.split_first().unwrap_or((&Symbol::EMPTY, &[]));
            by_first.entry(*first).or_default().push(rest);
        }
        let join = |(first, rests): (Symbol, Vec<&[Symbol]>)| match rests.iter().all(|rest| *rest == rests[0]) {
            true => [&[first], rests[0]].concat(),
            false => vec![first, self.factored(&rests)],
        };
        let choices = by_first.into_iter().map(join).collect();
        self.choice(choices)
    }

    pub fn any_of(&mut self, choices: impl IntoIterator<Item = Symbol>) -> Symbol {
        let choices: IndexSet<_> = choices.into_iter().collect();
        self.choice(choices.into_iter().map(|choice| vec![choice]).collect())
    }

    pub fn optional(&mut self, part: Symbol) -> Symbol {
        self.any_of([Symbol::EMPTY, part])
    }

    pub fn repeat(&mut self, part: Symbol, min: u32, max: Option<u32>) -> Symbol {
        match (min, max) {
            _ if max.is_some_and(|max| max < min) => Symbol::NOTHING,
            (_, Some(0)) => Symbol::EMPTY,
            _ => self.share(Rule::Repeat(part, min, max)),
        }
    }

    fn share(&mut self, rule: Rule) -> Symbol {
        *self.shared.entry(rule).or_insert_with_key(|rule| {
            self.rules.push(rule.clone());
            Symbol::Rule(self.rules.len() - 1)
        })
    }

    /// The texts of `symbol`, as far as a pattern can have them.
    pub fn flatten(&mut self, symbol: Symbol, flattening: &mut Flattening) -> Outcome<Pattern> {
        if let Some(&pattern) = flattening.known.get(&symbol) {
            return Ok(pattern);
        }
        self.check_limits()?;
        let rule = match symbol {
            Symbol::Lexeme(pattern) | Symbol::Lazy(pattern) => {
                flattening.leaves.insert(symbol);
                return Ok(pattern);
            }
            Symbol::Rule(rule) if flattening.open.len() < MAX_DEPTH && !flattening.open.contains(&rule) => rule,
            Symbol::Rule(_) => {
                flattening.is_inexact = true;
                flattening.is_partial = true;
                return Ok(Pattern::NOTHING);
            }
            Symbol::Set(_) => {
                flattening.is_inexact = true;
                flattening.leaves.insert(symbol);
                return Ok(self.patterns.literal("["));
            }
        };
        flattening.open.push(rule);
        let pattern = match self.rules[rule].clone() {
            Rule::Repeat(part, min, max) => {
                let part = self.flatten(part, flattening)?;
                self.patterns.repeat(part, min, max)
            }
            Rule::Choice(choices) => {
                let mut patterns = Vec::new();
                for parts in choices {
                    let parts: Outcome<Vec<_>> = parts.into_iter().map(|it| self.flatten(it, flattening)).collect();
                    patterns.push(self.patterns.concat(&parts?));
                }
                self.patterns.or(&patterns)
            }
        };
        flattening.open.pop();
        flattening.known.insert(symbol, pattern);
        Ok(pattern)
    }

    /// Whether each rule has a text. One that has none would lead an answer into a dead end.
    pub fn productive_rules(&mut self) -> Outcome<Vec<bool>> {
        // For each choice, its rule and how many of its parts are not yet known to have a text.
        let mut waiting: Vec<(usize, usize)> = Vec::new();
        let mut users = vec![Vec::new(); self.rules.len()];
        let mut found = Vec::new();
        for rule in 0..self.rules.len() {
            let choices = match &self.rules[rule] {
                Rule::Choice(choices) => choices.clone(),
                Rule::Repeat(part, min, _) => vec![if *min == 0 { Vec::new() } else { vec![*part] }],
            };
            for parts in choices {
                let mut unknown = 0;
                for part in parts {
                    if let Symbol::Rule(used) = part {
                        users[used].push(waiting.len());
                    }
                    unknown += usize::from(!self.has_text(part, &[])?);
                }
                found.extend((unknown == 0).then_some(rule));
                waiting.push((rule, unknown));
            }
        }
        let mut productive = vec![false; self.rules.len()];
        while let Some(rule) = found.pop() {
            productive[rule] = true;
            for choice in std::mem::take(&mut users[rule]) {
                let (user, unknown) = &mut waiting[choice];
                *unknown -= 1;
                found.extend((*unknown == 0).then_some(*user));
            }
        }
        Ok(productive)
    }

    /// `productive` is from [`Self::productive_rules`]. A lexeme that is too complex to tell was refused when it was made.
    pub fn has_text(&mut self, symbol: Symbol, productive: &[bool]) -> Outcome<bool> {
        Ok(match symbol {
            Symbol::Rule(rule) => productive.get(rule) == Some(&true),
            Symbol::Lexeme(pattern) | Symbol::Lazy(pattern) => attempt(self.patterns.is_void(pattern))? == Ok(false),
            Symbol::Set(set) => self.sets[set].is_some() || self.unguarded.contains(&set),
        })
    }
}

pub fn too_large() -> Fault {
    Fault::Exhausted("its grammar is too large".into())
}

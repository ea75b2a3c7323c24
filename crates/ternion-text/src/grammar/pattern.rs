//! Regular languages, with intersection and difference.
//!
//! derivre, llguidance's regex engine, checks its fuel only between operations. So a pattern is measured as it is built,
//! and one for which a single operation could take long never reaches it.

use std::collections::HashMap;
use std::rc::Rc;

use indexmap::IndexSet;
use llguidance::derivre::{ExprRef, RegexAst, RegexBuilder};
use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::automaton::{Automaton, too_complex};
use super::meter::{Fault, Meter, Outcome};

const MAX_NODES: usize = 1 << 20;
const MAX_LENGTH: u64 = 1 << 20;
const MAX_DEPTH: u32 = 5_000;
/// Of repeats and intersections inside one another, each of which a derivative copies.
const MAX_NESTING: u32 = 250;
/// A derivative takes time and memory in the square of the optional parts in a row.
const MAX_OPTIONALS: u64 = 1_000;
/// derivre's units of work for all of a grammar's lexemes.
const MAX_BUILD_COST: u64 = 4_000_000;
/// The automata that are kept for matching, and the work that each may hold.
const KEPT_AUTOMATA: usize = 512;
const KEPT_COST: u64 = 20_000;
/// derivre multiplies out the branches of an intersection, unless it is written as a complement.
const MAX_PRODUCT: u64 = 250_000;

/// A set of texts. Those that were built alike are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Pattern(usize);

impl Pattern {
    pub const NOTHING: Self = Self(0);
    pub const EMPTY: Self = Self(1);
    pub const CHARACTER: Self = Self(2);
    pub const ANY: Self = Self(3);
}

#[derive(PartialEq, Eq, Hash)]
pub enum Node {
    Literal(String),
    /// Ranges of characters, with both ends.
    Class(Vec<(char, char)>),
    Concat(Vec<Pattern>),
    Or(Vec<Pattern>),
    /// What is in all of the first, of which there is at least one, and in none of the second.
    Meet(Vec<Pattern>, Vec<Pattern>),
    Repeat(Pattern, u32, Option<u32>),
    /// Decimals without a sign that are multiples of the first, over ten to the power of the second.
    MultipleOf(u32, u32),
    /// Any text, as bytes. Only with that does derivre see at once that a difference has ruled out all that could
    /// follow. With any characters, it searches through every length that the other side allows.
    Bytes,
}

#[derive(Clone, Copy, Default)]
struct Measure {
    /// Its nodes, were none of them shared.
    size: u64,
    /// Its parts in a row, once concatenations are flattened.
    length: u64,
    /// Those of them that may be empty.
    optionals: u64,
    depth: u32,
    /// Like `depth`, but only repeats and intersections count.
    nesting: u32,
    is_nullable: bool,
    /// Whether only a search can tell that it has any text.
    may_be_void: bool,
}

/// All the patterns of one compilation.
pub struct Patterns<'a> {
    pub meter: &'a Meter,
    nodes: IndexSet<Rc<Node>>,
    measures: Vec<Measure>,
    escaped: HashMap<Pattern, Pattern>,
    automata: HashMap<Pattern, Automaton>,
    voids: HashMap<Pattern, Outcome<bool>>,
}

impl<'a> Patterns<'a> {
    pub fn new(meter: &'a Meter) -> Self {
        let mut patterns = Self {
            meter,
            nodes: IndexSet::new(),
            measures: Vec::new(),
            escaped: HashMap::new(),
            automata: HashMap::new(),
            voids: HashMap::new(),
        };
        patterns.add(Node::Or(Vec::new()));
        patterns.literal("");
        patterns.class(&[('\0', char::MAX)]);
        patterns.repeat(Pattern::CHARACTER, 0, None);
        patterns
    }

    /// Fails if the compilation is out of time, or has too many patterns.
    pub fn check_limits(&self) -> Outcome<()> {
        if self.nodes.len() > MAX_NODES {
            return Err(Fault::Exhausted("its patterns are too large".into()));
        }
        self.meter.check()
    }

    pub fn node(&self, pattern: Pattern) -> Rc<Node> {
        self.nodes[pattern.0].clone()
    }

    pub fn depth(&self, pattern: Pattern) -> usize {
        self.measures[pattern.0].depth as usize
    }

    pub fn literal(&mut self, text: &str) -> Pattern {
        self.add(Node::Literal(text.into()))
    }

    pub fn class(&mut self, ranges: &[(char, char)]) -> Pattern {
        let ranges: Vec<_> = ranges.iter().copied().filter(|(first, last)| first <= last).collect();
        if ranges.is_empty() { Pattern::NOTHING } else { self.add(Node::Class(ranges)) }
    }

    pub fn unicode_class(&mut self, class: &ClassUnicode) -> Pattern {
        self.class(&class.iter().map(|range| (range.start(), range.end())).collect::<Vec<_>>())
    }

    pub fn concat(&mut self, parts: &[Pattern]) -> Pattern {
        let parts: Vec<_> = parts.iter().copied().filter(|&part| part != Pattern::EMPTY).collect();
        match parts[..] {
            [] => Pattern::EMPTY,
            [only] => only,
            _ if parts.contains(&Pattern::NOTHING) => Pattern::NOTHING,
            _ => self.add(Node::Concat(parts)),
        }
    }

    pub fn or(&mut self, choices: &[Pattern]) -> Pattern {
        let choices = distinct(choices, Pattern::NOTHING);
        match choices[..] {
            [only] => only,
            _ if choices.contains(&Pattern::ANY) => Pattern::ANY,
            _ => self.add(Node::Or(choices)),
        }
    }

    /// The texts that are in all of `all`, and in none of `none`.
    pub fn meet(&mut self, all: &[Pattern], none: &[Pattern]) -> Pattern {
        let mut all = distinct(all, Pattern::ANY);
        let none = distinct(none, Pattern::NOTHING);
        if all.is_empty() {
            all.push(Pattern::ANY);
        }
        if all.iter().any(|part| *part == Pattern::NOTHING || none.binary_search(part).is_ok()) {
            return Pattern::NOTHING;
        }
        if let ([only], []) = (&all[..], &none[..]) { *only } else { self.add(Node::Meet(all, none)) }
    }

    pub fn repeat(&mut self, part: Pattern, min: u32, max: Option<u32>) -> Pattern {
        match (part, min, max) {
            _ if max.is_some_and(|max| max < min) => Pattern::NOTHING,
            (Pattern::EMPTY, ..) | (Pattern::NOTHING, 0, _) | (_, _, Some(0)) => Pattern::EMPTY,
            (Pattern::NOTHING, ..) | (_, 1, Some(1)) => part,
            _ => self.add(Node::Repeat(part, min, max)),
        }
    }

    /// The texts that have any of `words` in them. It is meant for ruling them out.
    pub fn containing(&mut self, words: &[&str]) -> Pattern {
        let words: Vec<_> = words.iter().map(|word| self.literal(word)).collect();
        let parts = [self.add(Node::Bytes), self.or(&words)];
        let start = self.concat(&parts);
        self.starting_with(start)
    }

    /// The texts that begin with one of `start`'s. It is meant for ruling them out.
    pub fn starting_with(&mut self, start: Pattern) -> Pattern {
        let parts = [start, self.add(Node::Bytes)];
        self.concat(&parts)
    }

    pub fn multiple_of(&mut self, digits: u32, scale: u32) -> Pattern {
        self.add(Node::MultipleOf(digits, scale))
    }

    /// Its texts as JSON strings.
    pub fn quote(&mut self, pattern: Pattern) -> Outcome<Pattern> {
        // llguidance only allows whole slices of the vocabulary at once if a difference is outermost.
        if let Node::Meet(all, none) = &*self.node(pattern) {
            let all: Outcome<Vec<_>> = all.iter().map(|&part| self.quote(part)).collect();
            let none: Outcome<Vec<_>> = none.iter().map(|&part| self.quote(part)).collect();
            return Ok(self.meet(&all?, &none?));
        }
        let quote = self.literal("\"");
        let escaped = self.escape(pattern)?;
        Ok(self.concat(&[quote, escaped, quote]))
    }

    /// Its texts as they are written inside a JSON string. Each has one spelling, so that differences carry over.
    pub fn escape(&mut self, pattern: Pattern) -> Outcome<Pattern> {
        if let Some(&escaped) = self.escaped.get(&pattern) {
            return Ok(escaped);
        }
        self.check_measure(pattern)?;
        let escaped = match &*self.node(pattern) {
            Node::Literal(text) => self.literal(&escape(text)),
            Node::Class(ranges) => self.escape_class(ranges),
            Node::Concat(parts) => {
                let parts = self.escape_each(parts)?;
                self.concat(&parts)
            }
            Node::Or(choices) => {
                let choices = self.escape_each(choices)?;
                self.or(&choices)
            }
            Node::Meet(all, none) => {
                let all = self.escape_each(all)?;
                let none = self.escape_each(none)?;
                self.meet(&all, &none)
            }
            &Node::Repeat(part, min, max) => {
                let part = self.escape(part)?;
                self.repeat(part, min, max)
            }
            Node::MultipleOf(..) | Node::Bytes => pattern,
        };
        self.escaped.insert(pattern, escaped);
        Ok(escaped)
    }

    fn escape_each(&mut self, patterns: &[Pattern]) -> Outcome<Vec<Pattern>> {
        patterns.iter().map(|&pattern| self.escape(pattern)).collect()
    }

    fn escape_class(&mut self, ranges: &[(char, char)]) -> Pattern {
        let mut plain = class_of(ranges);
        let mut special = class_of(&[('\0', '\x1f'), ('"', '"'), ('\\', '\\')]);
        special.intersect(&plain);
        plain.difference(&special);
        let characters = special.iter().flat_map(|range| range.start()..=range.end());
        let escapes: Vec<_> = characters.map(|it| self.literal(&escape(&it.to_string())[1..])).collect();
        let escaped = [self.literal("\\"), self.or(&escapes)];
        let choices = [self.unicode_class(&plain), self.concat(&escaped)];
        self.or(&choices)
    }

    pub fn matches(&mut self, pattern: Pattern, text: &str) -> Outcome<bool> {
        let mut automaton = self.automata.remove(&pattern).map_or_else(|| self.automaton(pattern), Ok)?;
        let matches = automaton.matches(text, self.meter);
        if self.automata.len() == KEPT_AUTOMATA {
            self.automata.clear();
        }
        if automaton.cost() < KEPT_COST {
            self.automata.insert(pattern, automaton);
        }
        matches
    }

    /// Whether it has no text. One that passes is also safe for llguidance to start a lexer with.
    pub fn is_void(&mut self, pattern: Pattern) -> Outcome<bool> {
        self.check_measure(pattern)?;
        if !self.measures[pattern.0].may_be_void {
            return Ok(pattern == Pattern::NOTHING);
        }
        if !self.voids.contains_key(&pattern) {
            let is_void = self.automaton(pattern).and_then(|mut automaton| automaton.is_void(self.meter));
            self.voids.insert(pattern, is_void);
        }
        self.voids[&pattern].clone()
    }

    pub fn automaton(&self, pattern: Pattern) -> Outcome<Automaton> {
        let mut builder = RegexBuilder::new();
        let start = self.lower(pattern, &mut builder, &mut HashMap::new())?;
        Ok(Automaton::new(builder.into_exprset(), start))
    }

    /// Builds it in derivre. `built` has what `builder` was given before.
    pub fn lower(
        &self,
        pattern: Pattern,
        builder: &mut RegexBuilder,
        built: &mut HashMap<Pattern, ExprRef>,
    ) -> Outcome<ExprRef> {
        if let Some(&expression) = built.get(&pattern) {
            return Ok(expression);
        }
        self.check_measure(pattern)?;
        let mut lower_each = |parts: &[Pattern]| -> Outcome<Vec<RegexAst>> {
            parts.iter().map(|&part| self.lower(part, builder, built).map(RegexAst::ExprRef)).collect()
        };
        let not = |ast| RegexAst::Not(Box::new(ast));
        let ast = match &*self.nodes[pattern.0] {
            Node::Literal(text) => RegexAst::Literal(text.clone()),
            Node::Class(ranges) => {
                let spell =
                    |&(first, last): &(char, char)| format!(r"\x{{{:x}}}-\x{{{:x}}}", first as u32, last as u32);
                RegexAst::Regex(format!("[{}]", ranges.iter().map(spell).collect::<String>()))
            }
            Node::Concat(parts) => RegexAst::Concat(lower_each(parts)?),
            Node::Or(choices) => RegexAst::Or(lower_each(choices)?),
            Node::Meet(all, none) => {
                let product = all.iter().map(|part| self.measures[part.0].size).fold(1, u64::saturating_mul);
                let mut parts = lower_each(all)?;
                if all.len() > 1 && product > MAX_PRODUCT {
                    parts = vec![not(RegexAst::Or(parts.into_iter().map(not).collect()))];
                }
                parts.push(not(RegexAst::Or(lower_each(none)?)));
                RegexAst::And(parts)
            }
            &Node::Repeat(part, min, max) => {
                RegexAst::Repeat(Box::new(lower_each(&[part])?.remove(0)), min, max.unwrap_or(u32::MAX))
            }
            &Node::MultipleOf(digits, scale) => RegexAst::MultipleOf(digits, scale),
            Node::Bytes => RegexAst::ExprRef(ExprRef::ANY_BYTE_STRING),
        };
        let expression = builder.mk(&ast).map_err(|cause| Fault::Invalid(cause.to_string()))?;
        if builder.exprset().cost() > MAX_BUILD_COST {
            return Err(too_complex());
        }
        built.insert(pattern, expression);
        Ok(expression)
    }

    fn check_measure(&self, pattern: Pattern) -> Outcome<()> {
        let Measure { length, optionals, depth, nesting, .. } = self.measures[pattern.0];
        if length > MAX_LENGTH || optionals > MAX_OPTIONALS || depth > MAX_DEPTH || nesting > MAX_NESTING {
            return Err(too_complex());
        }
        self.check_limits()
    }

    fn add(&mut self, node: Node) -> Pattern {
        if let Some(index) = self.nodes.get_index_of(&node) {
            return Pattern(index);
        }
        self.measures.push(self.measure(&node));
        Pattern(self.nodes.insert_full(Rc::new(node)).0)
    }

    fn measure(&self, node: &Node) -> Measure {
        let parts = match node {
            Node::Literal(_) | Node::Class(_) | Node::MultipleOf(..) | Node::Bytes => Vec::new(),
            Node::Concat(parts) | Node::Or(parts) => parts.clone(),
            Node::Meet(all, none) => [&all[..], none].concat(),
            Node::Repeat(part, ..) => vec![*part],
        };
        let parts: Vec<_> = parts.iter().map(|part| self.measures[part.0]).collect();
        let sum = |field: fn(&Measure) -> u64| parts.iter().map(field).fold(0, u64::saturating_add);
        let is_nullable = match node {
            Node::Literal(text) => text.is_empty(),
            Node::Class(_) | Node::MultipleOf(..) => false,
            Node::Bytes => true,
            Node::Concat(_) => parts.iter().all(|part| part.is_nullable),
            Node::Or(_) => parts.iter().any(|part| part.is_nullable),
            Node::Meet(all, _) => parts.iter().enumerate().all(|(at, part)| part.is_nullable == (at < all.len())),
            Node::Repeat(_, min, _) => *min == 0 || parts[0].is_nullable,
        };
        let (length, optionals) = match node {
            Node::Literal(text) => (text.len() as u64, 0),
            Node::Concat(_) => (sum(|part| part.length), sum(|part| part.optionals)),
            Node::Class(_) | Node::MultipleOf(..) | Node::Or(_) | Node::Meet(..) | Node::Repeat(..) | Node::Bytes => {
                (1, is_nullable.into())
            }
        };
        let nests = matches!(node, Node::Meet(..) | Node::Repeat(_, _, None | Some(2..)));
        Measure {
            size: sum(|part| part.size).saturating_add(1),
            length,
            optionals,
            depth: parts.iter().map(|part| part.depth + 1).max().unwrap_or(0),
            nesting: parts.iter().map(|part| part.nesting).max().unwrap_or(0) + u32::from(nests),
            is_nullable,
            may_be_void: matches!(node, Node::Meet(..)) || parts.iter().any(|part| part.may_be_void),
        }
    }
}

pub fn class_of(ranges: &[(char, char)]) -> ClassUnicode {
    ClassUnicode::new(ranges.iter().map(|&(first, last)| ClassUnicodeRange::new(first, last)))
}

fn escape(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// In order, once each, and without `neutral`.
fn distinct(patterns: &[Pattern], neutral: Pattern) -> Vec<Pattern> {
    let mut patterns: Vec<_> = patterns.iter().copied().filter(|&pattern| pattern != neutral).collect();
    patterns.sort_unstable();
    patterns.dedup();
    patterns
}

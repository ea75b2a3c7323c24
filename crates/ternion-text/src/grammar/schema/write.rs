//! From shapes to the rules of their JSON.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::number;
use super::shape::{Array, Kind, Scalar, Shape};
use super::solver::Solver;
use super::syntax::{Level, Style};
use super::term::{Gap, Id, Keyword, Size, Type};
use crate::answer::Types;
use crate::form::Syntax;
use crate::grammar::automaton::Automaton;
use crate::grammar::cfg::{Cfg, Flattening, Symbol, too_large};
use crate::grammar::meter::{Fault, Outcome, attempt};
use crate::grammar::pattern::Pattern;
use crate::grammar::sets::Items;

/// A space, or a new line and its indent. With no bound, a model that is lost may write nothing else.
const SPACE: &str = r"( |\n[ \t]{0,24})?";

/// derivre's units of work for the automata of all sets, which an answer keeps.
const MAX_SETS_COST: u64 = 8_000_000;
/// An answer may well use up so many items or names.
const FEW: usize = 1_000;

/// JSON's signs. Each takes the white space beside it, which keeps the parser's rows few.
#[derive(Clone, Copy)]
pub struct Signs {
    pub space: Symbol,
    pub comma: Symbol,
    pub colon: Symbol,
    pub open_object: Symbol,
    pub close_object: Symbol,
    pub close_empty_object: Symbol,
    pub close_array: Symbol,
}

impl Signs {
    pub fn new(cfg: &mut Cfg<'_>) -> Outcome<Self> {
        Self::with_space(cfg, SPACE)
    }

    fn with_space(cfg: &mut Cfg<'_>, space: &str) -> Outcome<Self> {
        let mut sign = |regex: &str| cfg.patterns.regex(&regex.replace('_', space)).map(Symbol::Lexeme);
        Ok(Self {
            space: sign("_")?,
            comma: sign("_,_")?,
            colon: sign("_:_")?,
            open_object: sign(r"\{_")?,
            close_object: sign(r"_\}")?,
            close_empty_object: sign(r"\}")?,
            close_array: sign(r"_\]")?,
        })
    }

    fn list(self) -> [Symbol; 6] {
        [self.space, self.comma, self.colon, self.open_object, self.close_object, self.close_array]
    }
}

/// A value to be written.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place {
    pub id: Id,
    /// Inside an array whose items differ, a number has one spelling, so that values can be compared as text.
    pub is_in_set: bool,
    pub level: Level,
}

pub struct Writer<'a, 'meter> {
    pub solver: Solver<'a, 'meter>,
    /// The whole one, from which the reader of arguments between tags takes their types.
    pub schema: &'a Value,
    syntax: Syntax,
    pub signs: Signs,
    pub gaps: Vec<Gap>,
    rules: HashMap<Place, usize>,
    unwritten: Vec<(Place, usize)>,
    /// The place in [`Cfg::sets`] for each kind.
    sets: HashMap<SetKind, usize>,
    /// Those that are inside an item of another.
    inner_sets: HashSet<usize>,
    /// Sets of few items, and names of unlisted properties that are few. A pattern has them repeat, and so a set around
    /// them would count on more items than there are.
    pub scarce: HashSet<Symbol>,
}

#[derive(PartialEq, Eq, Hash)]
struct SetKind {
    item: Symbol,
    min: u32,
    /// Whether some of its items are written by rules of their own.
    has_contains: bool,
}

impl<'a, 'meter> Writer<'a, 'meter> {
    /// The symbol for `root`, and what it does not enforce.
    pub fn write(
        solver: Solver<'a, 'meter>,
        root: Id,
        schema: &'a Value,
        syntax: Syntax,
    ) -> Outcome<(Symbol, Vec<Gap>)> {
        let signs = Signs::new(solver.cfg)?;
        let mut writer = Self {
            solver,
            schema,
            syntax,
            signs,
            gaps: Vec::new(),
            rules: HashMap::new(),
            unwritten: Vec::new(),
            sets: HashMap::new(),
            inner_sets: HashSet::new(),
            scarce: HashSet::new(),
        };
        let level = if syntax == Syntax::Json { Level::Inner } else { Level::Arguments };
        let root = writer.value(Place { id: root, is_in_set: false, level });
        while let Some((place, rule)) = writer.unwritten.pop() {
            let body = writer.alternatives(place)?;
            writer.solver.cfg.define(rule, body);
        }
        writer.finish_sets()?;
        Ok((root, writer.gaps))
    }

    pub fn value(&mut self, place: Place) -> Symbol {
        if place.id == Id::NEVER {
            return Symbol::NOTHING;
        }
        Symbol::Rule(*self.rules.entry(place).or_insert_with(|| {
            let rule = self.solver.cfg.declare();
            self.unwritten.push((place, rule));
            rule
        }))
    }

    pub fn note_gap(&mut self, keyword: Keyword, reason: &str) {
        if self.gaps.iter().all(|gap| gap.keyword != keyword) {
            self.gaps.push(Gap { keyword, reason: reason.into() });
        }
    }

    fn alternatives(&mut self, place: Place) -> Outcome<Symbol> {
        let shapes = self.solver.shapes(place.id)?;
        let whole = self.solver.cfg.patterns.regex(number::WHOLE)?;
        let has_fractions = has_fractions(&shapes, whole);
        let mut scalars = Vec::new();
        let mut choices = Vec::new();
        let style = Style { syntax: self.syntax, level: place.level, is_in_set: place.is_in_set };
        for shape in shapes {
            self.solver.cfg.check_limits()?;
            if style.own_tags().is_some_and(|(_, types)| !is_among(shape.of(), types)) {
                continue;
            }
            shape.gaps.iter().for_each(|gap| self.note_gap(gap.keyword, &gap.reason));
            match &shape.kind {
                Kind::Scalar(scalar) if scalar.of == Type::Number => {
                    scalars.push(self.number(scalar, whole, place.is_in_set && has_fractions)?);
                }
                Kind::Scalar(scalar) if scalar.of == Type::String => scalars.push(self.string(scalar, style)?),
                Kind::Scalar(scalar) => {
                    let literals = self.solver.pattern_of(scalar)?;
                    scalars.push(style.literals(&mut self.solver.cfg.patterns, literals)?);
                }
                Kind::Array(array) => choices.extend(self.array(array, place.is_in_set)?),
                Kind::Object(object) => {
                    let signs = style.signs(self.solver.cfg, self.signs)?;
                    choices.push(vec![signs.open_object, self.object(object, style, signs)?]);
                }
            }
        }
        let cfg = &mut *self.solver.cfg;
        if let Some((tags, _)) = style.own_tags() {
            choices.iter_mut().for_each(|parts| parts.push(cfg.literal(tags.after_value)));
        }
        let scalars = cfg.patterns.or(&scalars);
        let scalars = style.closed(&mut cfg.patterns, scalars);
        cfg.patterns.is_void(scalars)?;
        choices.push(vec![Symbol::Lexeme(scalars)]);
        Ok(cfg.factored(&choices.iter().map(Vec::as_slice).collect::<Vec<_>>()))
    }

    fn string(&mut self, scalar: &Scalar, style: Style) -> Outcome<Pattern> {
        let pattern = self.solver.pattern_of(scalar)?;
        let patterns = &mut self.solver.cfg.patterns;
        let quoted = style.string(patterns, pattern).and_then(|quoted| patterns.is_void(quoted).map(|_| quoted));
        match attempt(quoted)? {
            Err(reason) if !scalar.all.is_empty() || !scalar.none.is_empty() => {
                self.note_gap("pattern", &reason);
                self.string(&Scalar { all: Vec::new(), none: Vec::new(), ..scalar.clone() }, style)
            }
            quoted => quoted.map_err(Fault::Unenforceable),
        }
    }

    /// With `has_point`, each number has a fraction, and that ends in a zero only if it is `.0`.
    fn number(&mut self, scalar: &Scalar, whole: Pattern, has_point: bool) -> Outcome<Pattern> {
        if let Some(literals) = &scalar.literals {
            let spell = |text: &str| format!("{text}{}", if has_point && !text.contains('.') { ".0" } else { "" });
            let literals = Some(literals.iter().map(|text| spell(text).into()).collect());
            return self.solver.pattern_of(&Scalar { literals, ..scalar.clone() });
        }
        let is_whole = scalar.all.contains(&whole);
        let is_free = scalar.all.iter().all(|&pattern| pattern == whole) && scalar.none.is_empty();
        let patterns = &mut self.solver.cfg.patterns;
        let spelling = patterns.regex(match (has_point, is_whole) {
            (true, true) => r"(0|-?[1-9][0-9]*)\.0",
            (true, false) => r"(0|-?[1-9][0-9]*)\.0|-?(0|[1-9][0-9]*)\.[0-9]*[1-9]",
            (false, true) => "0|-?[1-9][0-9]*",
            (false, false) if is_free => r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
            (false, false) => r"0(\.[0-9]+)?|-0\.0*[1-9][0-9]*|-?[1-9][0-9]*(\.[0-9]+)?",
        })?;
        if is_free {
            return Ok(spelling);
        }
        let pattern = patterns.meet(&[&scalar.all[..], &[spelling]].concat(), &scalar.none);
        Ok(attempt(patterns.is_void(pattern))?.map_or_else(
            |reason| {
                ["multipleOf", "minimum", "maximum"].into_iter().for_each(|keyword| self.note_gap(keyword, &reason));
                spelling
            },
            |_| pattern,
        ))
    }

    /// The parts of an empty array, and those of one with items.
    fn array(&mut self, array: &Array, is_in_set: bool) -> Outcome<[Vec<Symbol>; 2]> {
        let Size { min, max } = array.size;
        let mut is_set = array.is_unique && max.is_none_or(|max| max > 1);
        if is_set && self.is_tuple(array)? {
            self.note_gap("uniqueItems", "the array is a tuple");
            is_set = false;
        }
        if is_set && self.spells_numbers_apart(array)? {
            self.note_gap("uniqueItems", "`contains` tells whole numbers from others");
            is_set = false;
        }
        let place = |id| Place { id, is_in_set: is_in_set || is_set, level: Level::Inner };
        let Signs { space, comma, close_array, .. } = self.signs;
        let rest = self.value(place(array.rest));
        let mut items = self.items(array, rest, place);
        let mut may_be_empty = min == 0;
        match array.contains[..] {
            [] => {}
            [wanted] if array.first.is_empty() && min <= 1 && max.is_none() => {
                let other = self.solver.terms.not("contains", wanted);
                let [hit, miss] = [wanted, other].map(|id| self.solver.terms.all([array.rest, id]));
                let [hit, miss] = [hit, miss].map(|id| self.value(place(id)));
                let cfg = &mut *self.solver.cfg;
                let [before, after] = [[miss, comma], [comma, rest]].map(|parts| cfg.sequence(&parts));
                let parts = [cfg.repeat(before, 0, None), hit, cfg.repeat(after, 0, None)];
                items = [cfg.sequence(&parts), Symbol::EMPTY];
                may_be_empty = false;
            }
            _ => self.note_gap("contains", "the array is a tuple, has bounds, or has several of them"),
        }
        let kind = SetKind { item: rest, min, has_contains: !array.contains.is_empty() };
        let cfg = &mut *self.solver.cfg;
        let open = match is_set {
            false => cfg.literal("["),
            true => Symbol::Set(*self.sets.entry(kind).or_insert_with(|| {
                cfg.sets.push(None);
                cfg.sets.len() - 1
            })),
        };
        if is_in_set && let Symbol::Set(set) = open {
            self.inner_sets.insert(set);
        }
        let empty = if may_be_empty { cfg.literal("]") } else { Symbol::NOTHING };
        Ok([vec![open, space, empty], vec![open, space, items[0], items[1], close_array]])
    }

    /// Ruling out another kind of array gives the first item a term of its own, which often comes to the same.
    fn is_tuple(&mut self, array: &Array) -> Outcome<bool> {
        Ok(match array.first[..] {
            [] => false,
            [first] => first != array.rest && self.solver.shapes(first)? != self.solver.shapes(array.rest)?,
            _ => true,
        })
    }

    /// Whether one item could be `1` and another `1.0`.
    fn spells_numbers_apart(&mut self, array: &Array) -> Outcome<bool> {
        let [wanted] = array.contains[..] else { return Ok(false) };
        let whole = self.solver.cfg.patterns.regex(number::WHOLE)?;
        if !has_fractions(&self.solver.shapes(array.rest)?, whole) {
            return Ok(false);
        }
        for part in [wanted, self.solver.terms.not("contains", wanted)] {
            let id = self.solver.terms.all([array.rest, part]);
            let shapes = self.solver.shapes(id)?;
            if shapes.iter().any(|shape| shape.of() == Type::Number) && !has_fractions(&shapes, whole) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The first item, and the others with their commas.
    fn items(&mut self, array: &Array, rest: Symbol, place: impl Fn(Id) -> Place) -> [Symbol; 2] {
        let Size { min, max } = array.size;
        let comma = self.signs.comma;
        let Some(listed) = Some(array.first.len().max(1) as u32).into_iter().chain(max).min().filter(|&it| it > 0)
        else {
            return [Symbol::NOTHING; 2];
        };
        let more = self.solver.cfg.sequence(&[comma, rest]);
        let mut tail = self.solver.cfg.repeat(more, min.saturating_sub(listed), max.map(|max| max - listed));
        for at in (1..listed).rev() {
            let item = self.value(place(array.item(at as usize)));
            let end = if at >= min { Symbol::EMPTY } else { Symbol::NOTHING };
            tail = self.solver.cfg.choice(vec![vec![end], vec![comma, item, tail]]);
        }
        [self.value(place(array.item(0))), tail]
    }

    /// Makes the automaton of each set's items, now that their rules are there.
    fn finish_sets(&mut self) -> Outcome<()> {
        let compact = Signs::with_space(self.solver.cfg, "")?;
        let mut cost = 0;
        let mut parts = Vec::new();
        for (SetKind { item, min, has_contains }, set) in std::mem::take(&mut self.sets) {
            let cfg = &mut *self.solver.cfg;
            let mut flattening = Flattening::default();
            for (sign, compact) in self.signs.list().into_iter().zip(compact.list()) {
                let compact = cfg.flatten(compact, &mut flattening)?;
                flattening.known.insert(sign, compact);
            }
            let pattern = cfg.flatten(item, &mut flattening)?;
            let mut automaton = cfg.patterns.automaton(pattern)?;
            let is_enough = min < 2 || automaton.has_more_than(automaton.start, min as usize - 1);
            let is_few = self.inner_sets.contains(&set) && is_scarce(&mut automaton);
            cost += automaton.cost();
            if cost > MAX_SETS_COST {
                return Err(too_large());
            }
            let is_complete = !flattening.is_partial && !has_contains;
            cfg.sets[set] = is_enough.then_some(Items { automaton, is_complete });
            if is_enough {
                self.scarce.extend(is_few.then_some(Symbol::Set(set)));
                parts.push((set, flattening.leaves));
            } else if flattening.is_partial {
                self.unguard(set, "its items are recursive");
            }
        }
        for (set, leaves) in parts {
            if !leaves.is_disjoint(&self.scarce) {
                self.unguard(set, "its items have sets of few values, or objects with few names that are not listed");
            }
        }
        Ok(())
    }

    fn unguard(&mut self, set: usize, reason: &str) {
        self.note_gap("uniqueItems", reason);
        self.solver.cfg.sets[set] = None;
        self.solver.cfg.unguarded.insert(set);
    }
}

pub fn is_scarce(automaton: &mut Automaton) -> bool {
    !automaton.has_more_than(automaton.start, FEW)
}

fn is_among(of: Type, types: Types) -> bool {
    match of {
        Type::Null => types.has(Types::NULL),
        Type::Boolean => types.has(Types::BOOLEAN),
        Type::Number => types.has_numbers(),
        Type::String => types.has(Types::STRING),
        Type::Array => types.has(Types::ARRAY),
        Type::Object => types.has(Types::OBJECT),
    }
}

/// `whole` is the pattern of whole numbers.
fn has_fractions(shapes: &[Shape], whole: Pattern) -> bool {
    shapes.iter().any(|shape| match &shape.kind {
        Kind::Scalar(Scalar { of: Type::Number, literals: Some(texts), .. }) => texts.concat().contains('.'),
        Kind::Scalar(scalar) => scalar.of == Type::Number && !scalar.all.contains(&whole),
        Kind::Array(_) | Kind::Object(_) => false,
    })
}

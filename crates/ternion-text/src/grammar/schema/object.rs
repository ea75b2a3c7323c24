//! The rules of an object: the properties that it knows by name, in their order, and then any others.

use std::collections::{BTreeSet, HashMap};

use indexmap::IndexSet;

use super::shape::{Kind, Object};
use super::syntax::{Level, Style};
use super::term::{Id, MembersId, Name, Size, Type};
use super::write::{Place, Signs, Writer, is_scarce};
use crate::answer::{PathSegment, Types};
use crate::form::Syntax;
use crate::grammar::cfg::{Cfg, Symbol};
use crate::grammar::meter::{Fault, Outcome, attempt};
use crate::grammar::pattern::Pattern;

/// Those that counting and dependencies may add to one object.
const MAX_EXTRA_STATES: usize = 4_000;
/// Sets of names that match more than one of `patternProperties`.
const MAX_OVERLAPS: usize = 32;

struct Property {
    key: Symbol,
    value: Symbol,
    is_required: bool,
    /// The places of those that must be there if this one is.
    needs: Vec<usize>,
    /// The places of those that cannot be there unless this one is.
    needed_by: Vec<usize>,
}

/// What the properties so far mean for those to come.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct State {
    /// It goes no higher than matters.
    count: u32,
    due: BTreeSet<usize>,
    barred: BTreeSet<usize>,
}

/// Names of properties that all match the same patterns.
struct Region {
    inside: Vec<Pattern>,
    outside: Vec<Pattern>,
}

impl Writer<'_, '_> {
    /// All that follows the opening brace.
    pub fn object(&mut self, object: &Object, style: Style, signs: Signs) -> Outcome<Symbol> {
        let mut names = self.solver.names_of(object);
        let allowed = self.allowed_names(object, &mut names)?;
        let is_delimited = matches!(style.syntax, Syntax::Delimited(_));
        if is_delimited {
            // The model has only ever seen them in this order.
            names.sort_by_cached_key(|name| name.to_lowercase());
        }
        let mut properties = Vec::new();
        for name in &names {
            let fits = object.names.is_empty() || self.solver.cfg.patterns.matches(allowed.all, name)?;
            let id = if fits { self.solver.value_of(&object.members, name)? } else { Id::NEVER };
            properties.push(Property {
                key: Symbol::Lexeme(style.key(&mut self.solver.cfg.patterns, name)?),
                value: self.value(self.place_of(name, id, style)),
                is_required: false,
                needs: Vec::new(),
                needed_by: Vec::new(),
            });
        }
        let place = |name| names.get_index_of(name).expect("the object knows it");
        object.required.iter().for_each(|name| properties[place(name)].is_required = true);
        for (_, name, needed) in &object.needs {
            properties[place(name)].needs.push(place(needed));
            properties[place(needed)].needed_by.push(place(name));
        }
        let other = match attempt(self.other_property(object, &names, allowed.unlisted, style, signs))? {
            Ok(other) => other,
            Err(reason) => {
                self.note_gap("patternProperties", &reason);
                self.other_property(&Object::default(), &names, Pattern::ANY, style, signs)?
            }
        };

        if is_delimited && style.is_in_set && other != Symbol::NOTHING {
            self.note_gap("uniqueItems", "this model's objects can be told apart only if their properties are listed");
        }

        let mut size = object.size;
        // Nothing keeps the model from repeating a name that is not listed, so only one of those counts.
        if other != Symbol::NOTHING && size.min as usize > names.len() + 1 {
            self.note_gap("minProperties", "the properties are not listed");
            size.min = names.len() as u32 + 1;
        }
        size.max = size.max.filter(|&max| other != Symbol::NOTHING || (max as usize) < names.len());
        let mut layout = Layout { properties, other, needs_other: !object.violated.is_empty(), size, signs };
        if let Some(symbol) = layout.write(self.solver.cfg)? {
            return Ok(symbol);
        }
        let counted = [(size.min > 0).then_some("minProperties"), size.max.map(|_| "maxProperties")];
        for keyword in object.needs.iter().map(|(keyword, ..)| *keyword).chain(counted.into_iter().flatten()) {
            self.note_gap(keyword, "it has too many cases");
        }
        layout.size = Size::default();
        for property in &mut layout.properties {
            property.needs.clear();
            property.needed_by.clear();
        }
        Ok(layout.write(self.solver.cfg)?.expect("it has one state for each property"))
    }

    /// Where the value of the property `name` lies, in an object of that `style`.
    fn place_of(&self, name: &str, id: Id, style: Style) -> Place {
        let level = match style.property_tags() {
            Some(_) => Level::Tagged(Types::at(self.schema, &[PathSegment::Key(name.into())])),
            None => Level::Inner,
        };
        Place { id, is_in_set: style.is_in_set, level }
    }

    /// What `propertyNames` allows. Those that it lists join `names`, so that each comes at most once.
    fn allowed_names(&mut self, object: &Object, names: &mut IndexSet<Name>) -> Outcome<AllowedNames> {
        if object.names.is_empty() {
            return Ok(AllowedNames { all: Pattern::ANY, unlisted: Pattern::ANY });
        }
        let mut all = Vec::new();
        let mut unlisted = Vec::new();
        let id = self.solver.terms.all(object.names.iter().copied());
        for shape in self.solver.shapes(id)?.iter().filter(|shape| shape.of() == Type::String) {
            let Kind::Scalar(scalar) = &shape.kind else { continue };
            shape.gaps.iter().for_each(|gap| self.note_gap(gap.keyword, &gap.reason));
            let pattern = self.solver.pattern_of(scalar)?;
            all.push(pattern);
            match &scalar.literals {
                Some(literals) => names.extend(literals.iter().cloned()),
                None => unlisted.push(pattern),
            }
        }
        let patterns = &mut self.solver.cfg.patterns;
        Ok(AllowedNames { all: patterns.or(&all), unlisted: patterns.or(&unlisted) })
    }

    /// One property whose name is in `allowed`, and not among `names`.
    fn other_property(
        &mut self,
        object: &Object,
        names: &IndexSet<Name>,
        allowed: Pattern,
        style: Style,
        signs: Signs,
    ) -> Outcome<Symbol> {
        let members = object.members.iter().chain(object.violated.iter().map(|(_, members)| members));
        let members: Vec<_> = members.map(|&members| self.solver.terms.members(members)).collect();
        let splitters: IndexSet<_> = members.iter().flat_map(|it| &it.patterns).map(|&(pattern, _)| pattern).collect();
        let mut choices = Vec::new();
        for region in self.regions(&splitters)? {
            let mut parts: Vec<_> = object.members.iter().map(|&members| self.value_in(members, &region)).collect();
            for &(keyword, members) in &object.violated {
                let value = self.value_in(members, &region);
                parts.push(self.solver.terms.not(keyword, value));
            }
            let id = self.solver.terms.all(parts);
            if id == Id::NEVER {
                continue;
            }
            let patterns = &mut self.solver.cfg.patterns;
            let taken: Vec<_> = names.iter().map(|name| patterns.literal(name)).collect();
            let is_free = allowed == Pattern::ANY && splitters.is_empty();
            let key = patterns.meet(&[&region.inside[..], &[allowed]].concat(), &[region.outside, taken].concat());
            let key = style.unlisted_keys(patterns, key)?;
            if !patterns.is_void(key)? {
                if style.is_in_set && !is_free && is_scarce(&mut patterns.automaton(key)?) {
                    self.scarce.insert(Symbol::Lexeme(key));
                }
                // The empty name stands for any that the schema does not list.
                let value = self.value(self.place_of("", id, style));
                choices.push(vec![Symbol::Lexeme(key), signs.colon, value]);
            }
        }
        Ok(self.solver.cfg.choice(choices))
    }

    /// Parts all names by which of `splitters` they match.
    fn regions(&mut self, splitters: &IndexSet<Pattern>) -> Outcome<Vec<Region>> {
        let patterns = &mut self.solver.cfg.patterns;
        let mut regions: Vec<Region> = Vec::new();
        for (earlier, &splitter) in splitters.iter().enumerate() {
            let mut own = Region { inside: vec![splitter], outside: Vec::new() };
            for at in 0..regions.len() {
                let inside = [&regions[at].inside[..], &[splitter]].concat();
                let overlap = patterns.meet(&inside, &regions[at].outside);
                if !patterns.is_void(overlap)? {
                    own.outside.extend(&regions[at].inside);
                    regions.push(Region { inside, outside: regions[at].outside.clone() });
                    regions[at].outside.push(splitter);
                }
            }
            if regions.len() > earlier + MAX_OVERLAPS {
                return Err(Fault::Unenforceable("too many of them overlap".into()));
            }
            regions.push(own);
        }
        regions.push(Region { inside: Vec::new(), outside: splitters.iter().copied().collect() });
        Ok(regions)
    }

    fn value_in(&mut self, members: MembersId, region: &Region) -> Id {
        let members = self.solver.terms.members(members);
        let matched = members.patterns.iter().filter(|(pattern, _)| region.inside.contains(pattern));
        let values: Vec<_> = matched.map(|&(_, value)| value).collect();
        if values.is_empty() { members.additional.unwrap_or(Id::ANY) } else { self.solver.terms.all(values) }
    }
}

struct AllowedNames {
    all: Pattern,
    unlisted: Pattern,
}

struct Layout {
    properties: Vec<Property>,
    /// One that is not among those.
    other: Symbol,
    needs_other: bool,
    size: Size,
    signs: Signs,
}

/// The two ways to go on from a state.
#[derive(Clone, Copy)]
struct Rest {
    /// With another property, and on to the closing brace.
    more: Symbol,
    may_end: bool,
}

impl Layout {
    /// Gives none if the states are too many.
    fn write(&self, cfg: &mut Cfg<'_>) -> Outcome<Option<Symbol>> {
        // The states before each property, and after the last.
        let mut levels = vec![IndexSet::from([State::default()])];
        let mut extra_states = 0;
        for at in 0..self.properties.len() {
            cfg.check_limits()?;
            let next = levels[at].iter().flat_map(|state| [self.take(at, state), self.skip(at, state)]);
            let next: IndexSet<_> = next.flatten().collect();
            extra_states += next.len().saturating_sub(1);
            if extra_states > MAX_EXTRA_STATES {
                return Ok(None);
            }
            levels.push(next);
        }

        let Signs { comma, colon, close_object, .. } = self.signs;
        let last = levels.pop().expect("there is a first");
        let mut rests: HashMap<_, _> = last.into_iter().map(|state| (state.clone(), self.end(cfg, &state))).collect();
        for (at, level) in levels.into_iter().enumerate().rev() {
            cfg.check_limits()?;
            let Property { key, value, .. } = self.properties[at];
            let rest_from = |state: State| {
                let taken = self.take(at, &state).map_or(Symbol::NOTHING, |next| {
                    let Rest { more, may_end } = rests[&next];
                    cfg.choice(vec![vec![comma, more], vec![if may_end { close_object } else { Symbol::NOTHING }]])
                });
                let stuck = Rest { more: Symbol::NOTHING, may_end: false };
                let skipped = self.skip(at, &state).map_or(stuck, |next| rests[&next]);
                let more = cfg.choice(vec![vec![key, colon, value, taken], vec![skipped.more]]);
                (state, Rest { more, may_end: skipped.may_end })
            };
            rests = level.into_iter().map(rest_from).collect();
        }
        let Rest { more, may_end } = rests[&State::default()];
        let empty = if may_end { self.signs.close_empty_object } else { Symbol::NOTHING };
        Ok(Some(cfg.any_of([more, empty])))
    }

    /// The state after the property `at` is written, if it may be.
    fn take(&self, at: usize, state: &State) -> Option<State> {
        let property = &self.properties[at];
        if property.value == Symbol::NOTHING || state.barred.contains(&at) || self.size.max == Some(state.count) {
            return None;
        }
        let mut next = state.clone();
        next.count = (state.count + 1).min(self.size.max.unwrap_or(self.size.min));
        next.due.remove(&at);
        next.due.extend(property.needs.iter().filter(|&&later| later > at && !self.properties[later].is_required));
        Some(next)
    }

    /// The state after the property `at` is left out, if it may be.
    fn skip(&self, at: usize, state: &State) -> Option<State> {
        let property = &self.properties[at];
        if property.is_required || state.due.contains(&at) {
            return None;
        }
        let mut next = state.clone();
        next.barred.remove(&at);
        next.barred.extend(property.needed_by.iter().filter(|&&later| later > at));
        Some(next)
    }

    /// What follows the properties that are known by name.
    fn end(&self, cfg: &mut Cfg<'_>, state: &State) -> Rest {
        let may_end = state.count >= self.size.min && !self.needs_other;
        if self.size.max == Some(state.count) || state.count + 1 < self.size.min {
            return Rest { more: Symbol::NOTHING, may_end };
        }
        let next = cfg.sequence(&[self.signs.comma, self.other]);
        let others = cfg.repeat(next, 0, self.size.max.map(|max| max - state.count - 1));
        Rest { more: cfg.sequence(&[self.other, others, self.signs.close_object]), may_end }
    }
}

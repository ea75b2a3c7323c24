//! From a term to shapes: the part that is exact.
//!
//! The terms of items and properties are only combined, not looked into, so recursion needs no care. What arrays and
//! objects must not fit is noted in their shapes, for `subtract` to take out when all that they may have is known.

use std::collections::HashMap;
use std::rc::Rc;

use indexmap::IndexSet;

use super::number;
use super::shape::{Kind, Object, Scalar, Shape, add_once};
use super::term::{Id, Members, MembersId, Name, Size, Term, Terms, Type};
use crate::grammar::cfg::{Cfg, too_large};
use crate::grammar::meter::{Fault, Outcome, attempt};
use crate::grammar::pattern::{Node, Pattern};

/// For one value.
const MAX_SHAPES: usize = 4_096;
/// The parser follows all of them at once.
pub const MAX_CASES: usize = 256;
const MAX_DEPTH: usize = 1_000;
const MAX_TERMS: usize = 500_000;
/// For the lists in terms and shapes, at any one time.
const MAX_BYTES: usize = 100 << 20;

pub struct Solver<'a, 'meter> {
    pub cfg: &'a mut Cfg<'meter>,
    pub terms: Terms,
    voids: HashMap<Id, bool>,
    depth: usize,
    /// The bytes of the shapes that the levels of the recursion keep.
    held: usize,
    /// The references that are being followed for one value.
    open: Vec<usize>,
}

impl<'a, 'meter> Solver<'a, 'meter> {
    pub fn new(cfg: &'a mut Cfg<'meter>, terms: Terms) -> Self {
        Self { cfg, terms, voids: HashMap::new(), depth: 0, held: 0, open: Vec::new() }
    }

    fn check_limits(&self) -> Outcome<()> {
        if self.terms.count() > MAX_TERMS || self.terms.bytes + self.held > MAX_BYTES {
            return Err(too_large());
        }
        self.cfg.check_limits()
    }

    /// Adds `shapes` to `kept`, and counts their memory until this level of the recursion ends.
    pub fn keep(&mut self, kept: &mut IndexSet<Shape>, shapes: Vec<Shape>) -> Outcome<()> {
        for shape in shapes {
            let bytes = shape.bytes();
            self.held += if kept.insert(shape) { bytes } else { 0 };
        }
        self.check_limits()
    }

    /// Like [`Self::nested`], for a level that begins with shapes of so many `bytes`.
    pub fn nested_with<T>(&mut self, bytes: usize, work: impl FnOnce(&mut Self) -> Outcome<T>) -> Outcome<T> {
        self.nested(|solver| {
            solver.held += bytes;
            work(solver)
        })
    }

    /// Does `work` on the target of a reference. One that leads back to itself, for the same value, adds no values.
    pub fn follow<T>(&mut self, place: usize, work: impl FnOnce(&mut Self, Id) -> T) -> T {
        let target = if self.open.contains(&place) { Id::NEVER } else { self.terms.targets[place] };
        self.open.push(place);
        let outcome = work(self, target);
        self.open.pop();
        outcome
    }

    /// Runs one level of a recursion.
    pub fn nested<T>(&mut self, work: impl FnOnce(&mut Self) -> Outcome<T>) -> Outcome<T> {
        self.check_limits()?;
        if self.depth == MAX_DEPTH {
            return Err(Fault::Invalid("its references go round in a circle, or too deep".into()));
        }
        self.depth += 1;
        let held = self.held;
        let outcome = work(self);
        self.held = held;
        self.depth -= 1;
        outcome
    }

    /// The values of `shapes` that fit `id`.
    pub fn meet(&mut self, shapes: Vec<Shape>, id: Id) -> Outcome<Vec<Shape>> {
        if shapes.is_empty() {
            return Ok(shapes);
        }
        // The others hand their shapes on, and keep no copy.
        let copies = matches!(*self.terms.get(id), Term::AnyOf(_) | Term::Cases(..));
        let bytes = if copies { shapes.iter().map(Shape::bytes).sum() } else { 0 };
        self.nested_with(bytes, |solver| solver.meet_term(shapes, id))
    }

    fn meet_term(&mut self, shapes: Vec<Shape>, id: Id) -> Outcome<Vec<Shape>> {
        let term = self.terms.get(id);
        let mut met = IndexSet::new();
        if let Term::All(parts) = &*term {
            return parts.iter().try_fold(shapes, |shapes, &part| self.meet(shapes, part));
        } else if let Term::Ref(place) = *term {
            return self.follow(place, |solver, target| solver.meet(shapes, target));
        } else if let Term::Cases(keyword, cases) = *term {
            let split = attempt(self.meet(shapes.clone(), cases))?.ok();
            let unsplit = || shapes.iter().map(|it| it.clone().with_gap(keyword, "it has too many cases")).collect();
            return Ok(split.filter(|split| split.len() <= MAX_CASES.max(shapes.len())).unwrap_or_else(unsplit));
        } else if let Term::AnyOf(choices) = &*term {
            for &choice in choices {
                let shapes = self.meet(shapes.clone(), choice)?;
                let shapes = self.prune(shapes)?;
                self.keep(&mut met, shapes)?;
                check_count(met.len())?;
            }
        } else {
            for shape in shapes {
                let shapes = self.meet_shape(shape, &term)?;
                self.keep(&mut met, shapes)?;
                check_count(met.len())?;
            }
        }
        Ok(met.into_iter().collect())
    }

    fn meet_shape(&mut self, mut shape: Shape, term: &Term) -> Outcome<Vec<Shape>> {
        let of = shape.of();
        match (term, &mut shape.kind) {
            (&Term::Not(keyword, denied), Kind::Scalar(_)) => return self.exclude(shape, keyword, denied),
            (&Term::Not(keyword, denied), _) => {
                if self.implies(&shape, denied)? {
                    return Ok(Vec::new());
                }
                add_once(&mut shape.excluded, (keyword, denied));
            }
            (&Term::Sealed(inner, others), Kind::Object(object)) => {
                let before = object.members.len();
                let mut shapes = self.meet(vec![shape], inner)?;
                for shape in &mut shapes {
                    self.check_limits()?;
                    if let Kind::Object(object) = &mut shape.kind {
                        object.members.extend(self.seal(&object.members[before..], [], others));
                    }
                }
                return Ok(shapes);
            }
            (&Term::Sealed(inner, _), _) => return self.meet(vec![shape], inner),
            (Term::Gap(about, gap), _) if about.is_none_or(|about| about == of) => {
                add_once(&mut shape.gaps, gap.clone())
            }
            (Term::Types(types), _) if !types.contains(&of) => return Ok(Vec::new()),
            (Term::Literals(literals), Kind::Scalar(scalar)) => {
                let mut kept = Vec::new();
                for (_, text) in literals.iter().filter(|(about, _)| *about == of) {
                    if self.has(scalar, text)? {
                        kept.push(text.clone());
                    }
                }
                if kept.is_empty() {
                    return Ok(Vec::new());
                }
                let literals = Some(kept.into());
                *scalar = Scalar { of, literals, all: Vec::new(), none: Vec::new(), size: Size::default() };
            }
            (Term::Literals(_), _) => return Ok(Vec::new()),
            (&Term::Matches(about, pattern), Kind::Scalar(scalar)) if about == of => {
                self.hold_to(scalar, pattern, true)?;
            }
            (&Term::Size(about, size), Kind::Scalar(scalar)) if about == of => match &mut scalar.literals {
                Some(texts) => *texts = texts.iter().filter(|text| size.has(text.chars().count())).cloned().collect(),
                None => scalar.size = scalar.size.meet(size),
            },
            (&Term::Size(Type::Array, size), Kind::Array(array)) => array.size = array.size.meet(size),
            (&Term::Size(Type::Object, size), Kind::Object(object)) => object.size = object.size.meet(size),
            (Term::Items(first, rest), Kind::Array(array)) => {
                let both =
                    |at| self.check_limits().map(|()| self.terms.all([array.item(at), *first.get(at).unwrap_or(rest)]));
                array.first = (0..first.len().max(array.first.len())).map(both).collect::<Outcome<_>>()?;
                array.rest = self.terms.all([array.rest, *rest]);
            }
            (Term::Unique, Kind::Array(array)) => array.is_unique = true,
            (&Term::Contains(item), Kind::Array(array)) => add_once(&mut array.contains, item),
            (&Term::Members(members), Kind::Object(object)) => object.members.push(members),
            (Term::Required(name), Kind::Object(object)) => add_once(&mut object.required, name.clone()),
            (Term::Needs(keyword, name, needed), Kind::Object(object)) => {
                add_once(&mut object.needs, (*keyword, name.clone(), needed.clone()));
            }
            (&Term::Names(names), Kind::Object(object)) => add_once(&mut object.names, names),
            _ => {}
        }
        Ok(vec![shape])
    }

    /// True only if every value of `shape` fits `id`, because `id` says nothing new about them.
    fn implies(&mut self, shape: &Shape, id: Id) -> Outcome<bool> {
        // The choices of a `oneOf` are many, and seldom imply one another.
        if matches!(*self.terms.get(id), Term::AnyOf(_)) {
            return Ok(false);
        }
        Ok(attempt(self.meet(vec![shape.clone()], id))?.is_ok_and(|met| met.contains(shape)))
    }

    /// Keeps the values that `pattern` matches, or those that it does not.
    pub fn hold_to(&mut self, scalar: &mut Scalar, pattern: Pattern, must_match: bool) -> Outcome<()> {
        let Some(literals) = &scalar.literals else {
            add_once(if must_match { &mut scalar.all } else { &mut scalar.none }, pattern);
            return Ok(());
        };
        let mut kept = Vec::new();
        for text in literals.iter() {
            if self.matches(scalar.of, pattern, text)? == must_match {
                kept.push(text.clone());
            }
        }
        scalar.literals = Some(kept.into());
        Ok(())
    }

    fn has(&mut self, scalar: &Scalar, text: &Name) -> Outcome<bool> {
        if let Some(literals) = &scalar.literals {
            return Ok(literals.binary_search(text).is_ok());
        }
        for (patterns, must_match) in [(&scalar.all, true), (&scalar.none, false)] {
            for &pattern in patterns {
                if self.matches(scalar.of, pattern, text)? != must_match {
                    return Ok(false);
                }
            }
        }
        Ok(scalar.size.has(text.chars().count()))
    }

    fn matches(&mut self, of: Type, pattern: Pattern, text: &str) -> Outcome<bool> {
        match of == Type::Number {
            true => self.cfg.patterns.matches(pattern, &number::padded(text)),
            false => self.cfg.patterns.matches(pattern, text),
        }
    }

    /// The characters of a string's values, or the decimal notation of a number's.
    pub fn pattern_of(&mut self, scalar: &Scalar) -> Outcome<Pattern> {
        let patterns = &mut self.cfg.patterns;
        if let Some(literals) = &scalar.literals {
            let literals: Vec<_> = literals.iter().map(|text| patterns.literal(text)).collect();
            return Ok(patterns.or(&literals));
        }
        // One class that is repeated takes the bounds itself, which spares a search through every length.
        if let (Type::String, &[only]) = (scalar.of, &scalar.all[..])
            && let Node::Repeat(class, min, max) = *patterns.node(only)
            && matches!(*patterns.node(class), Node::Class(_))
        {
            let size = scalar.size.meet(Size { min, max });
            let bounded = patterns.repeat(class, size.min, size.max);
            return Ok(patterns.meet(&[bounded], &scalar.none));
        }
        let base = match scalar.of == Type::Number {
            // Zero has no sign, or it would pass for less than zero.
            true => patterns.regex(r"0(\.[0-9]+)?|-0\.0*[1-9][0-9]*|-?[1-9][0-9]*(\.[0-9]+)?")?,
            false => patterns.repeat(Pattern::CHARACTER, scalar.size.min, scalar.size.max),
        };
        Ok(patterns.meet(&[&scalar.all[..], &[base]].concat(), &scalar.none))
    }

    /// Gives `others` to the properties that are not among `names`, and that none of `members` speaks of.
    pub fn seal(
        &mut self,
        members: &[MembersId],
        names: impl IntoIterator<Item = Name>,
        others: Id,
    ) -> Option<MembersId> {
        let members: IndexSet<_> = members.iter().collect();
        let members: Vec<Rc<Members>> = members.into_iter().map(|&id| self.terms.members(id)).collect();
        if members.iter().any(|members| members.additional.is_some()) {
            return None;
        }
        let names = members.iter().flat_map(|members| members.names.iter().cloned()).chain(names);
        let patterns = members.iter().flat_map(|it| &it.patterns).map(|&(pattern, _)| (pattern, Id::ANY)).collect();
        let listed = Members::of(names.map(|name| (name, Id::ANY)));
        Some(self.terms.add_members(Members { patterns, additional: Some(others), ..listed }))
    }

    /// The properties that `object` knows by name, in order.
    pub fn names_of(&self, object: &Object) -> IndexSet<Name> {
        let members: IndexSet<_> = object.members.iter().collect();
        let listed = members.into_iter().flat_map(|&members| self.terms.members(members).names.clone());
        let needed = object.needs.iter().flat_map(|(_, name, needed)| [name.clone(), needed.clone()]);
        listed.chain(object.required.iter().cloned()).chain(needed).collect()
    }

    /// What all of `members` ask of the property `name`.
    pub fn value_of(&mut self, members: &[MembersId], name: &str) -> Outcome<Id> {
        self.check_limits()?;
        let mut parts = Vec::new();
        for &members in members {
            let members = self.terms.members(members);
            let before = parts.len();
            parts.extend(members.by_name.get(name));
            for &(pattern, value) in &members.patterns {
                parts.extend(self.cfg.patterns.matches(pattern, name)?.then_some(value));
            }
            parts.extend(members.additional.filter(|_| parts.len() == before));
        }
        Ok(self.terms.all(parts))
    }

    /// Drops shapes that are sure to have no value.
    pub fn prune(&mut self, shapes: Vec<Shape>) -> Outcome<Vec<Shape>> {
        let mut kept = Vec::new();
        for shape in shapes {
            self.check_limits()?;
            if attempt(self.is_void_shape(&shape))? != Ok(true) {
                kept.push(shape);
            }
        }
        Ok(kept)
    }

    /// True only if nothing fits `id`.
    pub fn is_void(&mut self, id: Id) -> Outcome<bool> {
        // A long chain of required properties is not followed to its end.
        if self.depth > MAX_DEPTH / 2 {
            return Ok(false);
        }
        if let Some(&is_void) = self.voids.get(&id) {
            return Ok(is_void);
        }
        self.voids.insert(id, false);
        // This is another value, for which any reference may come again.
        let open = std::mem::take(&mut self.open);
        let shapes = self.nested(|solver| solver.meet(Shape::universe(), id).and_then(|shapes| solver.prune(shapes)));
        self.open = open;
        let is_void = attempt(shapes)?.is_ok_and(|shapes| shapes.is_empty());
        self.voids.insert(id, is_void);
        Ok(is_void)
    }

    fn is_void_shape(&mut self, shape: &Shape) -> Outcome<bool> {
        match &shape.kind {
            Kind::Scalar(Scalar { literals: Some(literals), .. }) => Ok(literals.is_empty()),
            Kind::Scalar(scalar) if scalar.all.is_empty() && scalar.none.is_empty() => Ok(scalar.size.is_void()),
            Kind::Scalar(scalar) => {
                let pattern = self.pattern_of(scalar)?;
                self.cfg.patterns.is_void(pattern)
            }
            Kind::Array(array) => {
                for at in 0..(array.size.min as usize).min(array.first.len() + 1) {
                    if self.is_void(array.item(at))? {
                        return Ok(true);
                    }
                }
                Ok(array.size.is_void())
            }
            Kind::Object(object) => {
                for name in &object.required {
                    let value = self.value_of(&object.members, name)?;
                    if self.is_void(value)? {
                        return Ok(true);
                    }
                }
                Ok(object.size.meet(Size::at_least(object.required.len() as u32)).is_void())
            }
        }
    }
}

fn check_count(shapes: usize) -> Outcome<()> {
    if shapes > MAX_SHAPES {
        return Err(Fault::Unenforceable(format!("a value has more than {MAX_SHAPES} alternatives")));
    }
    Ok(())
}

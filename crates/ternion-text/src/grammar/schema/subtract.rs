//! Takes out of a shape the values that fit a term, for `not`, `if` and `oneOf`.
//!
//! What is left never fits the term. For arrays and objects it may be less than all that does not: an array goes against
//! `items` in its first items, for instance, and not only in a later one.

use indexmap::IndexSet;

use super::number;
use super::shape::{Kind, Object, Shape, add_once};
use super::solver::{MAX_CASES, Solver};
use super::term::{Id, Keyword, Members, MembersId, Name, Size, Term, Type};
use crate::grammar::meter::{Fault, Outcome, attempt};

impl Solver<'_, '_> {
    /// The shapes of `id`, with nothing left to exclude.
    pub fn shapes(&mut self, id: Id) -> Outcome<Vec<Shape>> {
        let shapes = self.meet(Shape::universe(), id)?;
        self.nested(|solver| solver.settle_all(shapes))
    }

    fn settle_all(&mut self, shapes: Vec<Shape>) -> Outcome<Vec<Shape>> {
        let mut settled = IndexSet::new();
        for shape in self.prune(shapes)? {
            let closed = self.close(shape.clone());
            let may_open = closed != shape;
            let mut rest = self.settle(closed)?;
            // Only a property that is not listed may tell it from what it must not be.
            if rest.is_empty() && may_open {
                rest = self.settle(shape)?.into_iter().map(|shape| self.close(shape)).collect();
            }
            self.keep(&mut settled, rest)?;
        }
        Ok(settled.into_iter().collect())
    }

    /// Keeps an object that lists its properties to those, unless it says otherwise: authors seldom mean to ask for
    /// invented ones.
    fn close(&mut self, mut shape: Shape) -> Shape {
        let Kind::Object(object) = &mut shape.kind else { return shape };
        let names = self.names_of(object);
        let members: Vec<_> = object.members.iter().map(|&id| self.terms.members(id)).collect();
        let is_listed = |name| members.iter().any(|members| members.by_name.contains_key(name));
        let needs_others = object.size.min as usize > names.len() || !object.violated.is_empty();
        if members.iter().any(|members| members.is_list) && object.required.iter().all(is_listed) && !needs_others {
            object.members.extend(self.seal(&object.members, names, Id::NEVER));
        }
        shape
    }

    fn settle(&mut self, mut shape: Shape) -> Outcome<Vec<Shape>> {
        let Some((keyword, denied)) = shape.excluded.pop() else { return Ok(vec![shape]) };
        let settle_rest = |solver: &mut Self, shapes: Vec<Shape>| {
            solver.nested_with(shapes.iter().map(Shape::bytes).sum(), |solver| {
                let mut settled = IndexSet::new();
                for shape in shapes {
                    let shapes = solver.nested_with(shape.bytes(), |solver| solver.settle(shape))?;
                    solver.keep(&mut settled, shapes)?;
                    check_cases(settled.len())?;
                }
                Ok(settled.into_iter().collect())
            })
        };
        let settled = self.subtract(shape.clone(), keyword, denied).and_then(|shapes| settle_rest(self, shapes));
        attempt(settled)?.or_else(|reason| settle_rest(self, vec![shape.with_gap(keyword, &reason)]))
    }

    /// Like [`Self::subtract`], but what cannot be taken out becomes a gap.
    pub fn exclude(&mut self, shape: Shape, keyword: Keyword, denied: Id) -> Outcome<Vec<Shape>> {
        let rest = attempt(self.subtract(shape.clone(), keyword, denied))?;
        Ok(rest.unwrap_or_else(|reason| vec![shape.with_gap(keyword, &reason)]))
    }

    fn subtract(&mut self, shape: Shape, keyword: Keyword, denied: Id) -> Outcome<Vec<Shape>> {
        self.nested_with(shape.bytes(), |solver| solver.subtract_term(shape, keyword, denied))
    }

    fn subtract_term(&mut self, shape: Shape, keyword: Keyword, denied: Id) -> Outcome<Vec<Shape>> {
        let term = self.terms.get(denied);
        if let Term::AnyOf(choices) = &*term {
            let mut shapes = vec![shape];
            for &choice in choices {
                shapes = self.nested(|solver| {
                    let mut rest = IndexSet::new();
                    for shape in shapes {
                        let shapes = solver.subtract(shape, keyword, choice)?;
                        solver.keep(&mut rest, shapes)?;
                        check_cases(rest.len())?;
                    }
                    Ok(rest.into_iter().collect())
                })?;
            }
            return Ok(shapes);
        } else if let Term::Ref(place) = *term {
            return self.follow(place, |solver, target| solver.subtract(shape, keyword, target));
        } else if let Term::Cases(_, cases) = *term {
            return self.subtract(shape, keyword, cases);
        }
        let both = self.meet(vec![shape.clone()], denied)?;
        if both.contains(&shape) && shape.gaps.is_empty() {
            return Ok(Vec::new());
        }
        if self.prune(both)?.is_empty() {
            return Ok(vec![shape]);
        }
        let rest = self.subtract_overlap(shape, keyword, &term)?;
        self.prune(rest)
    }

    /// For a shape that has values which fit `term`, and so is of a type that it allows.
    fn subtract_overlap(&mut self, mut shape: Shape, keyword: Keyword, term: &Term) -> Outcome<Vec<Shape>> {
        let of = shape.of();
        let unsupported = |what: &str| Err(Fault::Unenforceable(format!("it would have to rule out `{what}`")));
        let opposites = match (term, &mut shape.kind) {
            (Term::All(parts), _) => return self.subtract_all(&shape, keyword, parts),
            (&Term::Sealed(inner, _), _) => return self.subtract(shape, keyword, inner),
            (&Term::Not(_, inner), _) => vec![inner],
            (Term::Literals(denied), Kind::Scalar(scalar)) => {
                if let Some(literals) = &mut scalar.literals {
                    let is_kept = |text: &&_| denied.binary_search(&(of, Clone::clone(*text))).is_err();
                    *literals = literals.iter().filter(is_kept).cloned().collect();
                    return Ok(vec![shape]);
                }
                let patterns = &mut self.cfg.patterns;
                let mut texts = Vec::new();
                for (_, text) in denied.iter().filter(|(about, _)| *about == of) {
                    texts.push(if of == Type::Number {
                        number::equal_to(patterns, text)?
                    } else {
                        patterns.literal(text)
                    });
                }
                add_once(&mut scalar.none, patterns.or(&texts));
                return Ok(vec![shape]);
            }
            (&Term::Matches(about, pattern), Kind::Scalar(scalar)) if about == of => {
                self.hold_to(scalar, pattern, false)?;
                return Ok(vec![shape]);
            }
            (&Term::Size(about, size), _) if about == of => {
                let below = size.min.checked_sub(1).map(|max| Size { min: 0, max: Some(max) });
                let above = size.max.map(|max| Size::at_least(max + 1));
                below.into_iter().chain(above).map(|size| self.terms.add(Term::Size(of, size))).collect()
            }
            (Term::Items(first, rest), Kind::Array(array)) => {
                let mut opposites = Vec::new();
                for at in 0..=first.len().max(array.first.len()) {
                    check_cases(at)?;
                    let mut items = vec![Id::ANY; at];
                    items.push(self.terms.not(keyword, *first.get(at).unwrap_or(rest)));
                    let parts = [Term::Size(of, Size::at_least(at as u32 + 1)), Term::Items(items, Id::ANY)];
                    let parts = parts.map(|part| self.terms.add(part));
                    opposites.push(self.terms.all(parts));
                }
                opposites
            }
            (&Term::Contains(item), Kind::Array(_)) => {
                let other = self.terms.not(keyword, item);
                vec![self.terms.add(Term::Items(Vec::new(), other))]
            }
            (Term::Required(name), Kind::Object(_)) => vec![self.terms.property(name, Id::NEVER)],
            (Term::Needs(_, name, needed), Kind::Object(_)) => {
                let parts = [self.terms.add(Term::Required(name.clone())), self.terms.property(needed, Id::NEVER)];
                vec![self.terms.all(parts)]
            }
            (&Term::Members(members), Kind::Object(_)) => return self.subtract_members(shape, keyword, members),
            (Term::Unique, Kind::Array(_)) => return unsupported("uniqueItems"),
            (Term::Names(_), Kind::Object(_)) => return unsupported("propertyNames"),
            (Term::Gap(about, gap), _) if about.is_none_or(|about| about == of) => return unsupported(gap.keyword),
            _ => Vec::new(),
        };
        let opposite = self.terms.any_of(opposites);
        self.meet(vec![shape], opposite)
    }

    /// A value need only go against one part, so a part that cannot be ruled out matters only if no other can.
    fn subtract_all(&mut self, shape: &Shape, keyword: Keyword, parts: &[Id]) -> Outcome<Vec<Shape>> {
        let mut rest = IndexSet::new();
        let mut failure = None;
        for &part in parts {
            match attempt(self.subtract(shape.clone(), keyword, part))? {
                Ok(shapes) if shapes.contains(shape) => return Ok(vec![shape.clone()]),
                Ok(shapes) => self.keep(&mut rest, shapes)?,
                Err(reason) => failure = Some(reason),
            }
            check_cases(rest.len())?;
        }
        match failure {
            Some(reason) if rest.is_empty() => Err(Fault::Unenforceable(reason)),
            Some(_) | None => Ok(rest.into_iter().collect()),
        }
    }

    /// Some property is there, and goes against what `denied` asks of it.
    fn subtract_members(&mut self, mut shape: Shape, keyword: Keyword, denied: MembersId) -> Outcome<Vec<Shape>> {
        let Kind::Object(object) = &shape.kind else { return Ok(Vec::new()) };
        let members = self.terms.members(denied);
        let mut names = self.names_of(object);
        names.extend(members.names.iter().cloned());
        let discriminators = if keyword == "oneOf" { self.discriminators(object, &members)? } else { Vec::new() };
        let mut opposites = Vec::new();
        for name in names.iter().filter(|name| discriminators.is_empty() || discriminators.contains(name)) {
            let value = self.value_of(&[denied], name)?;
            let other = self.terms.not(keyword, value);
            if other != Id::NEVER {
                let parts = [self.terms.add(Term::Required(name.clone())), self.terms.property(name, other)];
                opposites.push(self.terms.all(parts));
            }
        }
        let is_shut = |members: &Members| members.additional == Some(Id::NEVER) && members.patterns.is_empty();
        let has_others = !object.members.iter().any(|&own| is_shut(&self.terms.members(own)));
        let opposite = self.terms.any_of(opposites);
        let mut rest = self.meet(vec![shape.clone()], opposite)?;
        let binds_others = members.additional.is_some_and(|value| value != Id::ANY) || !members.patterns.is_empty();
        if let Kind::Object(object) = &mut shape.kind
            && discriminators.is_empty()
            && has_others
            && binds_others
        {
            object.members.push(self.terms.add_members(Members::of(names.into_iter().map(|name| (name, Id::ANY)))));
            object.violated.push((keyword, denied));
            rest.push(shape);
        }
        Ok(rest)
    }

    /// The properties that both list, with values that never agree. A choice of a `oneOf` that has one is told from the
    /// others by that alone, since the ways in which their other properties could differ multiply.
    fn discriminators(&mut self, object: &Object, other: &Members) -> Outcome<Vec<Name>> {
        let mut found = Vec::new();
        for (name, &theirs) in &other.by_name {
            let own = self.value_of(&object.members, name)?;
            let both = self.terms.all([own, theirs]);
            if self.is_void(both)? && !self.is_void(own)? && !self.is_void(theirs)? {
                found.push(name.clone());
            }
        }
        Ok(found)
    }
}

fn check_cases(cases: usize) -> Outcome<()> {
    if cases > MAX_CASES { Err(Fault::Unenforceable("it has too many cases".into())) } else { Ok(()) }
}

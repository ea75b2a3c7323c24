//! Finds the `unevaluatedProperties` that cannot be ruled out.
//!
//! The solver takes the choices of an `anyOf` one by one, although a value that fits several has the properties of all of
//! them evaluated. That only loses values, until the result is negated.

use std::collections::HashSet;

use super::term::{Id, Term, Terms};
use crate::grammar::meter::{Meter, Outcome};

/// How a term was come to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Way {
    Plain,
    Negated,
    /// It is negated, and an `unevaluatedProperties` depends on what it evaluates.
    Sealed,
    /// The same, as one of several choices that may hold at once.
    Chosen,
}

/// Whether `root` negates one that depends on any of `overlapping`, whose choices may hold at once.
pub fn is_misjudged(terms: &Terms, root: Id, overlapping: &HashSet<Id>, meter: &Meter) -> Outcome<bool> {
    let mut seen = HashSet::new();
    let mut pending = vec![(root, Way::Plain)];
    while let Some((id, mut way)) = pending.pop() {
        meter.check()?;
        if !seen.insert((id, way)) {
            continue;
        }
        if way == Way::Sealed && overlapping.contains(&id) {
            way = Way::Chosen;
        }
        // The way to a part of the value.
        let inward = if way == Way::Plain { Way::Plain } else { Way::Negated };
        match &*terms.get(id) {
            Term::Members(_) | Term::Sealed(..) if way == Way::Chosen => return Ok(true),
            Term::All(parts) | Term::AnyOf(parts) => pending.extend(parts.iter().map(|&part| (part, way))),
            &Term::Cases(_, cases) => pending.push((cases, way)),
            &Term::Ref(place) => pending.push((terms.targets[place], way)),
            &Term::Not(_, denied) => pending.push((denied, Way::Negated)),
            &Term::Sealed(inner, others) => {
                pending.extend([(inner, if way == Way::Plain { way } else { Way::Sealed }), (others, inward)]);
            }
            Term::Items(first, rest) => pending.extend(first.iter().chain([rest]).map(|&item| (item, inward))),
            &Term::Contains(inner) | &Term::Names(inner) => pending.push((inner, inward)),
            &Term::Members(members) => {
                let members = terms.members(members);
                let patterned = members.patterns.iter().map(|(_, value)| value);
                let values = members.by_name.values().chain(patterned).chain(&members.additional);
                pending.extend(values.map(|&value| (value, inward)));
            }
            Term::Gap(..)
            | Term::Types(_)
            | Term::Literals(_)
            | Term::Matches(..)
            | Term::Size(..)
            | Term::Unique
            | Term::Required(_)
            | Term::Needs(..) => {}
        }
    }
    Ok(false)
}

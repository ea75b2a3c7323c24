//! A schema as a formula, whose atoms each say one thing about a value.

use std::collections::BTreeMap;
use std::rc::Rc;

use indexmap::IndexSet;

use crate::grammar::pattern::Pattern;

/// Names a term. Those that were built alike are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(usize);

impl Id {
    pub const ANY: Self = Self(0);
    pub const NEVER: Self = Self(1);
}

/// Names a [`Members`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MembersId(usize);

pub type Keyword = &'static str;
pub type Name = Rc<str>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Type {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

/// A keyword that is not enforced, and why.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Gap {
    pub keyword: Keyword,
    pub reason: Rc<str>,
}

/// Bounds on a string's characters, an array's items or an object's properties.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Size {
    pub min: u32,
    pub max: Option<u32>,
}

impl Size {
    pub fn at_least(min: u32) -> Self {
        Self { min, max: None }
    }

    pub fn meet(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.into_iter().chain(other.max).min() }
    }

    pub fn is_void(self) -> bool {
        self.max.is_some_and(|max| max < self.min)
    }

    pub fn has(self, count: usize) -> bool {
        count >= self.min as usize && self.max.is_none_or(|max| count <= max as usize)
    }
}

/// As in JSON Schema, an atom about one type holds for the values of all others.
#[derive(PartialEq, Eq, Hash)]
pub enum Term {
    All(Vec<Id>),
    AnyOf(Vec<Id>),
    /// With the keyword that it comes from.
    Not(Keyword, Id),
    /// The target at this place in [`Terms::targets`].
    Ref(usize),
    /// One that splits values into cases. It becomes a gap where the cases would be too many.
    Cases(Keyword, Id),
    /// About one type, or about all.
    Gap(Option<Type>, Gap),
    Types(Vec<Type>),
    /// One of these scalars, in order. A string is given by its characters, and any other by its JSON.
    Literals(Vec<(Type, Name)>),
    /// On a string's characters, or on a number in decimal notation.
    Matches(Type, Pattern),
    Size(Type, Size),
    /// The first items, and the others.
    Items(Vec<Id>, Id),
    Unique,
    Contains(Id),
    Members(MembersId),
    Required(Name),
    /// If the first property is there, so is the second.
    Needs(Keyword, Name, Name),
    Names(Id),
    /// The first holds, and the properties that it says nothing of fit the second.
    Sealed(Id, Id),
}

/// One schema's `properties`, `patternProperties` and `additionalProperties`.
#[derive(Default, PartialEq, Eq, Hash)]
pub struct Members {
    /// In the schema's order.
    pub names: Vec<Name>,
    pub by_name: BTreeMap<Name, Id>,
    pub patterns: Vec<(Pattern, Id)>,
    pub additional: Option<Id>,
    /// Whether its author listed the properties, and so hardly wants others.
    pub is_list: bool,
}

impl Members {
    pub fn of(properties: impl IntoIterator<Item = (Name, Id)>) -> Self {
        let mut members = Self::default();
        for (name, value) in properties {
            if members.by_name.insert(name.clone(), value).is_none() {
                members.names.push(name);
            }
        }
        members
    }
}

pub struct Terms {
    terms: IndexSet<Rc<Term>>,
    members: IndexSet<Rc<Members>>,
    /// What each reference leads to.
    pub targets: Vec<Id>,
    /// About what the lists in all of them take.
    pub bytes: usize,
}

impl Terms {
    pub fn new() -> Self {
        let terms = [Term::All(Vec::new()), Term::AnyOf(Vec::new())].into_iter().map(Rc::new).collect();
        Self { terms, members: IndexSet::new(), targets: Vec::new(), bytes: 0 }
    }

    pub fn count(&self) -> usize {
        self.terms.len()
    }

    pub fn get(&self, id: Id) -> Rc<Term> {
        self.terms[id.0].clone()
    }

    pub fn add(&mut self, term: Term) -> Id {
        let bytes =
            if let Term::All(ids) | Term::AnyOf(ids) | Term::Items(ids, _) = &term { size_of_val(&ids[..]) } else { 0 };
        let (index, is_new) = self.terms.insert_full(Rc::new(term));
        self.bytes += if is_new { bytes } else { 0 };
        Id(index)
    }

    pub fn members(&self, id: MembersId) -> Rc<Members> {
        self.members[id.0].clone()
    }

    pub fn add_members(&mut self, members: Members) -> MembersId {
        // Each name is in the tree too, whose nodes are half full.
        let bytes = 4 * size_of_val(&members.names[..]) + size_of_val(&members.patterns[..]);
        let (index, is_new) = self.members.insert_full(Rc::new(members));
        self.bytes += if is_new { bytes } else { 0 };
        MembersId(index)
    }

    /// That the property `name`, if it is there, fits `value`.
    pub fn property(&mut self, name: &Name, value: Id) -> Id {
        let members = self.add_members(Members::of([(name.clone(), value)]));
        self.add(Term::Members(members))
    }

    /// Nested ones are flattened and repeats dropped, so that a recursive schema leads to only so many.
    pub fn all(&mut self, parts: impl IntoIterator<Item = Id>) -> Id {
        let mut flat = IndexSet::new();
        for part in parts {
            if let Term::All(inner) = &*self.terms[part.0] {
                flat.extend(inner);
            } else {
                flat.insert(part);
            }
        }
        let is_denied =
            |part: &Id| matches!(&*self.terms[part.0], Term::Not(_, denied) if self.is_among(*denied, &flat));
        match flat.len() {
            _ if flat.contains(&Id::NEVER) || flat.iter().any(is_denied) => Id::NEVER,
            1 => flat[0],
            _ => self.add(Term::All(flat.into_iter().collect())),
        }
    }

    fn is_among(&self, id: Id, parts: &IndexSet<Id>) -> bool {
        parts.contains(&id) || matches!(&*self.terms[id.0], Term::All(own) if own.iter().all(|it| parts.contains(it)))
    }

    pub fn any_of(&mut self, choices: impl IntoIterator<Item = Id>) -> Id {
        let choices: IndexSet<_> = choices.into_iter().filter(|&choice| choice != Id::NEVER).collect();
        match choices.len() {
            _ if choices.contains(&Id::ANY) => Id::ANY,
            1 => choices[0],
            _ => self.add(Term::AnyOf(choices.into_iter().collect())),
        }
    }

    pub fn not(&mut self, keyword: Keyword, id: Id) -> Id {
        match (id, &*self.terms[id.0]) {
            (Id::ANY, _) => Id::NEVER,
            (Id::NEVER, _) => Id::ANY,
            (_, Term::Not(_, inner)) => *inner,
            _ => self.add(Term::Not(keyword, id)),
        }
    }

    pub fn gap(&mut self, about: Option<Type>, keyword: Keyword, reason: &str) -> Id {
        self.add(Term::Gap(about, Gap { keyword, reason: reason.into() }))
    }
}

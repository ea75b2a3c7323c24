//! Sets of values of one type, in a form that a grammar can be written from. A schema is a union of them.

use std::rc::Rc;

use super::term::{Gap, Id, Keyword, MembersId, Name, Size, Type};
use crate::grammar::pattern::Pattern;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shape {
    pub kind: Kind,
    /// Terms that its values must not fit, which are yet to be taken out.
    pub excluded: Vec<(Keyword, Id)>,
    /// What its values should fit too, but are not held to.
    pub gaps: Vec<Gap>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Kind {
    Scalar(Scalar),
    Array(Array),
    Object(Object),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Scalar {
    pub of: Type,
    /// If given, these are all its values, in order, and the patterns and the size no longer matter.
    pub literals: Option<Rc<[Name]>>,
    pub all: Vec<Pattern>,
    pub none: Vec<Pattern>,
    pub size: Size,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Array {
    pub first: Vec<Id>,
    pub rest: Id,
    pub size: Size,
    pub is_unique: bool,
    pub contains: Vec<Id>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Object {
    pub members: Vec<MembersId>,
    pub required: Vec<Name>,
    /// If the first property is there, so is the second.
    pub needs: Vec<(Keyword, Name, Name)>,
    /// What every name must fit.
    pub names: Vec<Id>,
    pub size: Size,
    /// With any of these, it has properties that nothing lists, and each of those goes against all of these.
    pub violated: Vec<(Keyword, MembersId)>,
}

impl Shape {
    /// One for each type.
    pub fn universe() -> Vec<Self> {
        let scalar = |of, literals: &[&str]| {
            let literals = (!literals.is_empty()).then(|| literals.iter().map(|&text| text.into()).collect());
            Kind::Scalar(Scalar { of, literals, all: Vec::new(), none: Vec::new(), size: Size::default() })
        };
        let array =
            Array { first: Vec::new(), rest: Id::ANY, size: Size::default(), is_unique: false, contains: Vec::new() };
        let kinds = [
            scalar(Type::Null, &["null"]),
            scalar(Type::Boolean, &["false", "true"]),
            scalar(Type::Number, &[]),
            scalar(Type::String, &[]),
            Kind::Array(array),
            Kind::Object(Object::default()),
        ];
        kinds.into_iter().map(|kind| Self { kind, excluded: Vec::new(), gaps: Vec::new() }).collect()
    }

    pub fn of(&self) -> Type {
        match &self.kind {
            Kind::Scalar(scalar) => scalar.of,
            Kind::Array(_) => Type::Array,
            Kind::Object(_) => Type::Object,
        }
    }

    /// About the memory that it takes, with its share of any literals.
    pub fn bytes(&self) -> usize {
        let lists = match &self.kind {
            Kind::Scalar(Scalar { literals, all, none, .. }) => {
                let literals = literals.as_ref().map_or(0, |texts| size_of_val(&**texts) / Rc::strong_count(texts));
                literals + size_of_val(&all[..]) + size_of_val(&none[..])
            }
            Kind::Array(Array { first, contains, .. }) => size_of_val(&first[..]) + size_of_val(&contains[..]),
            Kind::Object(Object { members, required, needs, names, violated, .. }) => {
                let listed = size_of_val(&members[..]) + size_of_val(&required[..]) + size_of_val(&needs[..]);
                listed + size_of_val(&names[..]) + size_of_val(&violated[..])
            }
        };
        size_of::<Self>() + lists + size_of_val(&self.excluded[..]) + size_of_val(&self.gaps[..])
    }

    pub fn with_gap(mut self, keyword: Keyword, reason: &str) -> Self {
        add_once(&mut self.gaps, Gap { keyword, reason: reason.into() });
        self
    }
}

impl Array {
    pub fn item(&self, index: usize) -> Id {
        self.first.get(index).copied().unwrap_or(self.rest)
    }
}

pub fn add_once<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}

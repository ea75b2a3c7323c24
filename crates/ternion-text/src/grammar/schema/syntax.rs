//! What differs from JSON where a form writes arguments in a syntax of its own: the signs, the keys and the strings.
//!
//! Raw text has no escapes. So it is kept clear of whatever would end it, or have it read as a value of another type.

use super::write::Signs;
use crate::answer::Types;
use crate::form::{ParameterTags, Syntax, is_bare_key};
use crate::grammar::cfg::{Cfg, Symbol};
use crate::grammar::meter::Outcome;
use crate::grammar::pattern::{Pattern, Patterns};

/// The names that a property may have with no quotes, if the schema does not list it.
const UNLISTED_KEY: &str = r#"[^\s\x00-\x1f\x85<>"'=:,()\[\]{}]{1,64}"#;

/// Where a value lies, as far as that changes how it is written.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Level {
    /// The object of all the arguments.
    Arguments,
    /// One argument between tags, for which its reader expects these types.
    Tagged(Types),
    Inner,
}

/// How one value is written.
#[derive(Clone, Copy)]
pub struct Style {
    pub syntax: Syntax,
    pub level: Level,
    pub is_in_set: bool,
}

impl Style {
    /// The tags around each of its properties, if it is such an object.
    pub fn property_tags(self) -> Option<&'static ParameterTags> {
        match self.syntax {
            Syntax::Tagged(tags) if self.level == Level::Arguments => Some(tags),
            Syntax::Json | Syntax::Delimited(_) | Syntax::Keywords | Syntax::Tagged(_) => None,
        }
    }

    /// The tags around the value itself, and the types that their reader expects.
    pub fn own_tags(self) -> Option<(&'static ParameterTags, Types)> {
        let (Syntax::Tagged(tags), Level::Tagged(types)) = (self.syntax, self.level) else { return None };
        Some((tags, types))
    }

    fn has_bare_keys(self) -> bool {
        matches!(self.syntax, Syntax::Delimited(_)) || self.level == Level::Arguments && self.syntax != Syntax::Json
    }

    /// The signs of an object, given those of `json`.
    pub fn signs(self, cfg: &mut Cfg<'_>, json: Signs) -> Outcome<Signs> {
        Ok(match self.syntax {
            Syntax::Keywords if self.level == Level::Arguments => {
                let [open_object, colon, close_object] = ["(", "=", ")"].map(|sign| cfg.literal(sign));
                let comma = Symbol::Lexeme(cfg.patterns.regex(", ?")?);
                Signs { open_object, colon, comma, close_object, close_empty_object: close_object, ..json }
            }
            Syntax::Tagged(_) if self.level == Level::Arguments => {
                let none = Symbol::EMPTY;
                Signs {
                    open_object: none,
                    colon: none,
                    comma: none,
                    close_object: none,
                    close_empty_object: none,
                    ..json
                }
            }
            Syntax::Json | Syntax::Delimited(_) | Syntax::Keywords | Syntax::Tagged(_) => json,
        })
    }

    /// The key of an object's property `name`.
    pub fn key(self, patterns: &mut Patterns<'_>, name: &str) -> Outcome<Pattern> {
        let text = patterns.literal(name);
        match self.property_tags() {
            Some(_) if name.contains(['<', '>', '\n']) || name.trim().trim_matches(['"', '\'']) != name => {
                Ok(Pattern::NOTHING)
            }
            Some(tags) => Ok(between(patterns, tags.before_key, text, tags.after_key)),
            None if self.has_bare_keys() && is_bare_key(name) => Ok(text),
            None if matches!(self.syntax, Syntax::Delimited(_)) => self.string(patterns, text),
            None => Ok(patterns.literal(&serde_json::Value::from(name).to_string())),
        }
    }

    /// The keys of an object's properties that have any of `names`.
    pub fn unlisted_keys(self, patterns: &mut Patterns<'_>, names: Pattern) -> Outcome<Pattern> {
        if !self.has_bare_keys() {
            return patterns.quote(names);
        }
        let bare = patterns.regex(UNLISTED_KEY)?;
        let bare = patterns.meet(&[names, bare], &[]);
        Ok(self.property_tags().map_or(bare, |tags| between(patterns, tags.before_key, bare, tags.after_key)))
    }

    /// The strings that have any of `texts`. Between tags, they lack the closing one.
    pub fn string(self, patterns: &mut Patterns<'_>, texts: Pattern) -> Outcome<Pattern> {
        if let Some((tags, types)) = self.own_tags() {
            let ends = [&[tags.value_closer()], tags.call_closers, tags.key_openers].concat();
            let mut excluded = vec![patterns.containing(&ends)];
            for (is_expected, spelling) in [
                (types.has(Types::NULL), r"null|None"),
                (types.has(Types::BOOLEAN), r"true|True|false|False"),
                (types.has_numbers(), r"-?[0-9][0-9.eE+-]*"),
            ] {
                if is_expected {
                    excluded.push(patterns.regex(&format!(r"[\s\x85]*({spelling})[\s\x85]*"))?);
                }
            }
            for (container, bracket) in [(Types::ARRAY, r"\["), (Types::OBJECT, r"\{")] {
                if types.has(container) {
                    let start = patterns.regex(&format!(r"[\s\x85]*{bracket}"))?;
                    excluded.push(patterns.starting_with(start));
                }
            }
            return Ok(patterns.meet(&[texts], &excluded));
        }
        let Syntax::Delimited(delimiter) = self.syntax else { return patterns.quote(texts) };
        // What keeps the items of a set apart follows quotes and escapes as JSON has them.
        let ends: &[&str] = if self.is_in_set { &["\"", "\\"] } else { &[delimiter] };
        let excluded = patterns.containing(ends);
        let raw = patterns.meet(&[texts], &[excluded]);
        Ok(between(patterns, delimiter, raw, delimiter))
    }

    /// The booleans or the null that are among `literals`, as JSON spells them and as the syntax does.
    pub fn literals(self, patterns: &mut Patterns<'_>, literals: Pattern) -> Outcome<Pattern> {
        let mut spellings = vec![literals];
        // Some templates write a lone argument between tags as Python does.
        if self.syntax == Syntax::Keywords && !self.is_in_set || self.own_tags().is_some() {
            for [json, python] in [["true", "True"], ["false", "False"], ["null", "None"]] {
                if patterns.matches(literals, json)? {
                    spellings.push(patterns.literal(python));
                }
            }
        }
        Ok(patterns.or(&spellings))
    }

    /// `scalars` and the tag after them, if there is one. As one lexeme, raw text cannot run on into the tag.
    pub fn closed(self, patterns: &mut Patterns<'_>, scalars: Pattern) -> Pattern {
        self.own_tags().map_or(scalars, |(tags, _)| between(patterns, "", scalars, tags.after_value))
    }
}

fn between(patterns: &mut Patterns<'_>, before: &str, inner: Pattern, after: &str) -> Pattern {
    let parts = [patterns.literal(before), inner, patterns.literal(after)];
    patterns.concat(&parts)
}

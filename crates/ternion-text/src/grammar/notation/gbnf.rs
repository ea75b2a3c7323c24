//! Parses llama.cpp's GBNF.

use super::cursor::Cursor;
use super::{Definitions, Expression};
use crate::grammar::meter::Outcome;
use crate::grammar::pattern::{Pattern, Patterns, class_of};

/// Its first rule tells.
pub fn is_gbnf(source: &str) -> bool {
    let mut cursor = Cursor::new(source);
    cursor.skip(true);
    cursor.name().is_ok() && cursor.eat("::=")
}

pub fn parse(source: &str, patterns: &mut Patterns<'_>) -> Outcome<Definitions> {
    let mut definitions = Definitions { start: "root", ..Definitions::default() };
    let mut cursor = Cursor::new(source);
    cursor.skip(true);
    while !cursor.rest.is_empty() {
        let name = cursor.name()?;
        cursor.expect("::=")?;
        definitions.rules.insert(name.into(), choices(&mut cursor, patterns)?.into());
        cursor.skip(true);
    }
    Ok(definitions)
}

fn choices(cursor: &mut Cursor<'_>, patterns: &mut Patterns<'_>) -> Outcome<Expression> {
    let mut choices = Vec::new();
    while choices.is_empty() || cursor.eat_bar() {
        // A choice may begin on the next line, unless another rule does.
        let before = cursor.rest;
        cursor.skip(true);
        if is_gbnf(cursor.rest) {
            cursor.rest = before;
        }
        let mut parts = Vec::new();
        while !cursor.is_at_end() {
            let atom = atom(cursor, patterns)?;
            parts.push(cursor.repeated(atom)?);
        }
        choices.push(Expression::Sequence(parts));
    }
    Ok(Expression::Choice(choices))
}

fn atom(cursor: &mut Cursor<'_>, patterns: &mut Patterns<'_>) -> Outcome<Expression> {
    patterns.check_limits()?;
    if cursor.eat("(") {
        cursor.enter()?;
        let group = choices(cursor, patterns)?;
        cursor.leave(")")?;
        Ok(group)
    } else if cursor.eat("\"") {
        Ok(Expression::Pattern(patterns.literal(&cursor.string()?)))
    } else if cursor.eat(".") {
        Ok(Expression::Pattern(Pattern::CHARACTER))
    } else if cursor.eat("[") {
        let is_negated = cursor.eat_here("^");
        let mut ranges = Vec::new();
        while !cursor.eat_here("]") {
            let first = cursor.character()?;
            let is_range = !cursor.rest.starts_with("-]") && cursor.eat_here("-");
            ranges.push((first, if is_range { cursor.character()? } else { first }));
        }
        let mut class = class_of(&ranges);
        if is_negated {
            class.negate();
        }
        Ok(Expression::Pattern(patterns.unicode_class(&class)))
    } else {
        Ok(Expression::Name(cursor.name()?.into()))
    }
}

//! Parses Lark, with llguidance's `&`, `~`, `{m,n}` and `%json`.

use serde_json::{Deserializer, Value};

use super::cursor::Cursor;
use super::{Definitions, Expression};
use crate::grammar::meter::Outcome;
use crate::grammar::pattern::Patterns;

const FLOAT: &str = r"[0-9]+[eE][+-]?[0-9]+|([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?";

pub fn parse(source: &str, patterns: &mut Patterns<'_>) -> Outcome<Definitions> {
    let definitions = Definitions { start: "start", has_lexer: true, ..Definitions::default() };
    let mut parser = Parser { cursor: Cursor::new(source), patterns, definitions };
    parser.cursor.skip(true);
    while !parser.cursor.rest.is_empty() {
        parser.statement()?;
        parser.cursor.skip(true);
    }
    Ok(parser.definitions)
}

struct Parser<'a, 'meter> {
    cursor: Cursor<'a>,
    patterns: &'a mut Patterns<'meter>,
    definitions: Definitions,
}

impl Parser<'_, '_> {
    fn statement(&mut self) -> Outcome<()> {
        if self.cursor.eat("%ignore") {
            let ignored = self.choices()?;
            self.definitions.ignored.push(ignored);
            return Ok(());
        } else if self.cursor.eat("%import") {
            return self.import();
        } else if self.cursor.eat("%llguidance") {
            let is_empty = self.json()?.as_object().is_some_and(|options| options.is_empty());
            return if is_empty { Ok(()) } else { Err(self.cursor.fault("options of llguidance are not supported")) };
        }
        // These, and priorities, only shape the tree that Lark builds.
        self.cursor.take_while(|it| it == '?' || it == '!');
        let name = self.cursor.name()?;
        if self.cursor.eat(".") {
            self.cursor.eat("-");
            self.cursor.number();
        }
        if self.cursor.rest.starts_with(['[', '{']) {
            return Err(self.cursor.fault("attributes and templates of rules are not supported"));
        }
        self.cursor.expect(":")?;
        let body = self.choices()?;
        self.define(name, body)
    }

    fn define(&mut self, name: &str, body: Expression) -> Outcome<()> {
        let is_terminal = name.trim_start_matches('_').starts_with(|it: char| it.is_ascii_uppercase());
        let named = if is_terminal { &mut self.definitions.terminals } else { &mut self.definitions.rules };
        match named.insert(name.into(), body.into()) {
            Some(_) => Err(self.cursor.fault(&format!("`{name:.60}` is defined twice"))),
            None => Ok(()),
        }
    }

    fn import(&mut self) -> Outcome<()> {
        if !self.cursor.eat("common") {
            return Err(self.cursor.fault("only `common` can be imported from"));
        }
        let is_list = self.cursor.eat("(");
        if !is_list {
            self.cursor.expect(".")?;
        }
        loop {
            let name = self.cursor.name()?;
            let regex = common(name).ok_or_else(|| self.cursor.fault(&format!("`common` has no `{name:.60}`")))?;
            let alias = if self.cursor.eat("->") { self.cursor.name()? } else { name };
            let pattern = self.patterns.unicode_regex(&regex)?;
            self.define(alias, Expression::Pattern(pattern))?;
            if !is_list || self.cursor.eat(")") {
                return Ok(());
            }
            self.cursor.expect(",")?;
        }
    }

    fn choices(&mut self) -> Outcome<Expression> {
        let mut choices = Vec::new();
        while choices.is_empty() || self.cursor.eat_bar() {
            let mut all = vec![self.sequence()?];
            while self.cursor.eat("&") {
                all.push(self.sequence()?);
            }
            choices.push(if all.len() == 1 { all.remove(0) } else { Expression::And(all) });
            if self.cursor.eat("->") {
                self.cursor.name()?;
            }
        }
        Ok(Expression::Choice(choices))
    }

    fn sequence(&mut self) -> Outcome<Expression> {
        let mut parts = Vec::new();
        while !self.cursor.is_at_end() {
            let is_negated = self.cursor.eat("~");
            let mut part = self.atom()?;
            if is_negated {
                part = Expression::Not(Box::new(part));
            }
            // Before a number, the tilde repeats.
            let before = self.cursor.rest;
            match self.cursor.eat("~").then(|| self.cursor.number()).flatten() {
                Some(min) => {
                    let max = if self.cursor.eat("..") { self.cursor.number() } else { Some(min) };
                    part = Expression::Repeat(Box::new(part), min, max);
                }
                None => self.cursor.rest = before,
            }
            parts.push(self.cursor.repeated(part)?);
        }
        Ok(Expression::Sequence(parts))
    }

    fn atom(&mut self) -> Outcome<Expression> {
        self.patterns.check_limits()?;
        if self.cursor.eat("(") {
            self.group(")")
        } else if self.cursor.eat("[") {
            Ok(Expression::Repeat(Box::new(self.group("]")?), 0, Some(1)))
        } else if self.cursor.eat("\"") {
            self.string()
        } else if self.cursor.eat("/") {
            self.regex()
        } else if self.cursor.eat("%json") {
            self.json().map(Expression::Json)
        } else {
            Ok(Expression::Name(self.cursor.name()?.into()))
        }
    }

    fn group(&mut self, bracket: &str) -> Outcome<Expression> {
        self.cursor.enter()?;
        let group = self.choices()?;
        self.cursor.leave(bracket)?;
        Ok(group)
    }

    fn string(&mut self) -> Outcome<Expression> {
        let text = self.cursor.string()?;
        Ok(Expression::Pattern(if self.cursor.eat_here("i") {
            self.patterns.unicode_regex(&format!("(?i){}", regex_syntax::escape(&text)))?
        } else if self.cursor.eat("..") {
            self.cursor.expect("\"")?;
            match (text.parse(), self.cursor.string()?.parse()) {
                (Ok(first), Ok(last)) => self.patterns.class(&[(first, last)]),
                _ => return Err(self.cursor.fault("a range goes from one character to another")),
            }
        } else {
            self.patterns.literal(&text)
        }))
    }

    fn regex(&mut self) -> Outcome<Expression> {
        let mut is_escaped = false;
        let end = self.cursor.rest.find(|character| {
            let is_end = character == '/' && !is_escaped;
            is_escaped = character == '\\' && !is_escaped;
            is_end
        });
        let end = end.ok_or_else(|| self.cursor.fault("a regular expression is not closed"))?;
        let source = &self.cursor.rest[..end];
        self.cursor.rest = &self.cursor.rest[end + 1..];
        let flags = self.cursor.take_while(|flag| "imsux".contains(flag));
        let flags = if flags.is_empty() { String::new() } else { format!("(?{flags})") };
        self.patterns.unicode_regex(&(flags + source)).map(Expression::Pattern)
    }

    fn json(&mut self) -> Outcome<Value> {
        let mut values = Deserializer::from_str(self.cursor.rest).into_iter::<Value>();
        let value = values.next().and_then(Result::ok).ok_or_else(|| self.cursor.fault("this is not valid JSON"))?;
        self.cursor.rest = &self.cursor.rest[values.byte_offset()..];
        Ok(value)
    }
}

/// The terminals of Lark's library.
fn common(name: &str) -> Option<String> {
    let regex = match name {
        "SIGNED_INT" | "SIGNED_FLOAT" | "SIGNED_NUMBER" => {
            return Some(format!("[+-]?({})", common(name.strip_prefix("SIGNED_")?)?));
        }
        "NUMBER" => return Some(format!("[0-9]+|{FLOAT}")),
        "FLOAT" => FLOAT,
        "DIGIT" => "[0-9]",
        "HEXDIGIT" => "[0-9A-Fa-f]",
        "INT" => "[0-9]+",
        "DECIMAL" => r"[0-9]+\.[0-9]*|\.[0-9]+",
        "ESCAPED_STRING" => r#""([^"\\\n]|\\.)*""#,
        "LCASE_LETTER" => "[a-z]",
        "UCASE_LETTER" => "[A-Z]",
        "LETTER" => "[A-Za-z]",
        "WORD" => "[A-Za-z]+",
        "CNAME" => "[A-Za-z_][A-Za-z0-9_]*",
        "WS_INLINE" => r"[ \t]+",
        "WS" => r"[ \t\f\r\n]+",
        "CR" => r"\r",
        "LF" => r"\n",
        "NEWLINE" => r"(\r?\n)+",
        "SH_COMMENT" => "#.*",
        "CPP_COMMENT" => "//.*",
        "C_COMMENT" => r"/\*([^*]|\*+[^*/])*\*+/",
        "SQL_COMMENT" => "--.*",
        _ => return None,
    };
    Some(regex.into())
}

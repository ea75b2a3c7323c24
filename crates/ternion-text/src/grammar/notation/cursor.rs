//! A place in a grammar's text, and what both notations write alike.

use super::Expression;
use crate::grammar::meter::{Fault, Outcome};

const MAX_NESTING: usize = 100;
/// Signs of repetition in a row.
const MAX_REPEATS: usize = 4;

pub struct Cursor<'a> {
    source: &'a str,
    pub rest: &'a str,
    nesting: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(source: &'a str) -> Self {
        Self { source, rest: source, nesting: 0 }
    }

    pub fn fault(&self, problem: &str) -> Fault {
        let line = self.source[..self.source.len() - self.rest.len()].matches('\n').count() + 1;
        Fault::Invalid(format!("{problem} (line {line})"))
    }

    pub fn unexpected(&self) -> Fault {
        match self.rest.lines().next().filter(|line| !line.trim().is_empty()) {
            Some(line) => self.fault(&format!("unexpected `{line:.20}`")),
            None => self.fault("the line ends too soon"),
        }
    }

    /// Passes white space and comments, and the ends of lines too if `is_across_lines` or inside brackets.
    pub fn skip(&mut self, is_across_lines: bool) {
        let is_across_lines = is_across_lines || self.nesting > 0;
        loop {
            self.take_while(|it| it.is_whitespace() && (is_across_lines || it != '\n'));
            if !self.rest.starts_with('#') && !self.rest.starts_with("//") {
                return;
            }
            self.take_while(|it| it != '\n');
        }
    }

    pub fn take_while(&mut self, is_taken: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(|it| !is_taken(it)).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    /// Takes `sign` if it comes next.
    pub fn eat(&mut self, sign: &str) -> bool {
        self.skip(false);
        self.eat_here(sign)
    }

    /// Like [`Self::eat`], with nothing before it.
    pub fn eat_here(&mut self, sign: &str) -> bool {
        self.rest.strip_prefix(sign).map(|rest| self.rest = rest).is_some()
    }

    pub fn expect(&mut self, sign: &str) -> Outcome<()> {
        if self.eat(sign) { Ok(()) } else { Err(self.unexpected()) }
    }

    /// Takes the bar before another choice, which may be on a later line.
    pub fn eat_bar(&mut self) -> bool {
        let before = self.rest;
        self.skip(true);
        let is_there = self.eat_here("|");
        if !is_there {
            self.rest = before;
        }
        is_there
    }

    /// Whether a sequence ends here.
    pub fn is_at_end(&mut self) -> bool {
        self.skip(false);
        self.rest.is_empty() || self.rest.starts_with(['\n', '|', ')', ']', '&']) || self.rest.starts_with("->")
    }

    pub fn enter(&mut self) -> Outcome<()> {
        self.nesting += 1;
        if self.nesting > MAX_NESTING { Err(self.fault("its brackets are nested too deep")) } else { Ok(()) }
    }

    pub fn leave(&mut self, bracket: &str) -> Outcome<()> {
        self.expect(bracket)?;
        self.nesting -= 1;
        Ok(())
    }

    pub fn name(&mut self) -> Outcome<&'a str> {
        self.skip(false);
        let length = self.rest.bytes().take_while(|it| it.is_ascii_alphanumeric() || b"_-".contains(it)).count();
        let (name, rest) = self.rest.split_at(length - usize::from(self.rest[length..].starts_with('>') && length > 1));
        self.rest = rest;
        if name.is_empty() { Err(self.unexpected()) } else { Ok(name) }
    }

    pub fn number(&mut self) -> Option<u32> {
        self.skip(false);
        let digits = self.take_while(|it| it.is_ascii_digit());
        (!digits.is_empty()).then(|| digits.parse().unwrap_or(u32::MAX).min(i32::MAX as u32))
    }

    /// `part`, with the `?`, `*`, `+` or bounds in braces that follow it.
    pub fn repeated(&mut self, mut part: Expression) -> Outcome<Expression> {
        for _ in 0..MAX_REPEATS {
            let (min, max) = if self.eat("?") {
                (0, Some(1))
            } else if self.eat("*") {
                (0, None)
            } else if self.eat("+") {
                (1, None)
            } else if self.eat("{") {
                let min = self.number().unwrap_or(0);
                let max = if self.eat(",") { self.number() } else { Some(min) };
                self.expect("}")?;
                (min, max)
            } else {
                break;
            };
            part = Expression::Repeat(Box::new(part), min, max);
        }
        Ok(part)
    }

    /// What follows an opening quote.
    pub fn string(&mut self) -> Outcome<String> {
        let mut text = String::new();
        while !self.eat_here("\"") {
            text.push(self.character()?);
        }
        Ok(text)
    }

    /// One character of a string or a class, which may be an escape.
    pub fn character(&mut self) -> Outcome<char> {
        let is_escape = self.eat_here("\\");
        let character = self.rest.chars().next().ok_or_else(|| self.fault("a string or a class is not closed"))?;
        self.rest = &self.rest[character.len_utf8()..];
        let digits = match character {
            _ if !is_escape => return Ok(character),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'f' => return Ok('\x0c'),
            'b' => return Ok('\x08'),
            _ if character.is_ascii_punctuation() => return Ok(character),
            _ => return Err(self.fault(&format!("`\\{character}` is no escape"))),
        };
        let code = self.rest.get(..digits).and_then(|hex| u32::from_str_radix(hex, 16).ok());
        let character = code.and_then(char::from_u32).ok_or_else(|| self.fault("an escape is no character"))?;
        self.rest = &self.rest[digits..];
        Ok(character)
    }
}

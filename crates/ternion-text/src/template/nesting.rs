//! Finds a `break` or `continue` that leaves a block other than its loop, which MiniJinja runs wrongly.

use minijinja::machinery::Token;

/// The open blocks that have a scope or capture their output.
#[derive(Default)]
pub struct Nesting<'a> {
    open: Vec<&'a str>,
    /// In a `set` tag, which opens a block unless an `=` follows.
    is_setting: bool,
}

impl<'a> Nesting<'a> {
    /// The block that `token` would jump out of, if any.
    pub fn follow(&mut self, previous: &Token<'a>, token: &Token<'a>) -> Option<&'a str> {
        match (previous, token) {
            (Token::BlockStart, &Token::Ident(tag)) => match tag {
                "for" | "with" | "generation" | "filter" | "autoescape" => self.open.push(tag),
                "set" => self.is_setting = true,
                "break" | "continue" => return self.open.last().copied().filter(|&block| block != "for"),
                _ if tag.strip_prefix("end") == self.open.last().copied() => drop(self.open.pop()),
                _ => {}
            },
            (_, Token::Assign) => self.is_setting = false,
            (_, Token::Pipe | Token::BlockEnd) if self.is_setting => {
                self.open.push("set");
                self.is_setting = false;
            }
            _ => {}
        }
        None
    }
}

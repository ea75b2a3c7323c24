//! Keeps text from driving the terminal.
//!
//! Config values, file names, a hub's messages and a model's words are all someone else's, and an escape sequence in
//! one could rewrite the screen, set the clipboard or type an answer. All output passes through [`Escaped`].

use std::io::{self, IsTerminal, Write};

/// Shows control characters to a terminal as `\u001b` and the like, which leaves JSON valid. Line ends and tabs pass.
/// A pipe or a file gets every byte as it is.
pub struct Escaped<W> {
    inner: W,
    is_terminal: bool,
    /// The last character was a carriage return, which is shown only if no line feed follows.
    holds_return: bool,
}

impl<W: Write + IsTerminal> Escaped<W> {
    pub fn new(inner: W) -> Self {
        Self { is_terminal: inner.is_terminal(), inner, holds_return: false }
    }
}

impl<W: Write> Write for Escaped<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.is_terminal {
            return self.inner.write(bytes);
        }
        let mut shown = String::with_capacity(bytes.len());
        // Formatting writes whole characters, and this takes all that it is given, so none is ever split.
        for character in String::from_utf8_lossy(bytes).chars() {
            if std::mem::replace(&mut self.holds_return, character == '\r') && character != '\n' {
                push_visible(&mut shown, '\r');
            }
            match character {
                '\r' => {}
                '\n' | '\t' => shown.push(character),
                _ => push_visible(&mut shown, character),
            }
        }
        self.inner.write_all(shown.as_bytes()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// `text` with no control character at all, for a progress bar, which draws on the terminal by itself.
pub fn label(text: &str) -> String {
    let mut shown = String::new();
    text.chars().for_each(|character| push_visible(&mut shown, character));
    shown
}

/// The controls are C0, DEL and C1.
fn push_visible(shown: &mut String, character: char) {
    match character.is_control() {
        true => shown.push_str(&format!("\\u{:04x}", u32::from(character))),
        false => shown.push(character),
    }
}

#[test]
fn a_terminal_gets_no_control_but_line_ends_and_tabs() {
    let show = |pieces: &[&[u8]]| {
        let mut terminal = Escaped { inner: Vec::new(), is_terminal: true, holds_return: false };
        pieces.iter().for_each(|piece| terminal.write_all(piece).unwrap());
        String::from_utf8(terminal.inner).unwrap()
    };
    assert_eq!(show(&["é\t\x1b]0;x\x07\x7f\u{9b}\n".as_bytes()]), "é\t\\u001b]0;x\\u0007\\u007f\\u009b\n");
    assert_eq!(show(&[b"a\r", b"\nb\r", b"\rc"]), "a\nb\\u000d\\u000dc");
    assert_eq!(show(&[b"\xc2", b"\x9b"]), "\u{fffd}\u{fffd}");
    assert_eq!(label("a\n\x1b[2J"), "a\\u000a\\u001b[2J");
}

//! From the text of a regular expression to a pattern.

use regex_syntax::hir::{Class, Hir, HirKind, Look};

use super::meter::{Fault, Outcome};
use super::pattern::{Pattern, Patterns};

const MAX_BYTES: usize = 64 << 10;
/// Each Unicode property has hundreds of ranges, and folding the case of a class goes through its characters.
const MAX_COSTLY_CLASSES: usize = 128;

/// Whether any text may come before a match, and after it.
#[derive(Clone, Copy)]
struct Ends {
    is_open_before: bool,
    is_open_after: bool,
}

impl Patterns<'_> {
    /// The texts that `source` matches whole. As in JavaScript, `\d` and `\w` are ASCII.
    pub fn regex(&mut self, source: &str) -> Outcome<Pattern> {
        self.with_lookaheads(&translate(source), false)
    }

    /// The texts in which `source` finds a match, as for a schema's `pattern`.
    pub fn search(&mut self, source: &str) -> Outcome<Pattern> {
        self.with_lookaheads(&translate(source), true)
    }

    /// Like [`Self::regex`], in the very syntax of the `regex` crate.
    pub fn unicode_regex(&mut self, source: &str) -> Outcome<Pattern> {
        self.with_lookaheads(source, false)
    }

    /// Look-aheads at the start are conditions on the whole text.
    fn with_lookaheads(&mut self, source: &str, is_search: bool) -> Outcome<Pattern> {
        let mut rest = source.strip_prefix('^').unwrap_or(source);
        let is_anchored = !is_search || rest.len() < source.len();
        let mut all = Vec::new();
        let mut none = Vec::new();
        let mut ends = Ends { is_open_before: is_search, is_open_after: is_search };
        if !is_anchored || !has_lookahead(rest) || top_level(rest).any(|(_, character)| character == '|') {
            return self.parse(source, ends);
        }
        ends.is_open_before = false;
        while let Some((end, _)) = top_level(rest).next().filter(|_| has_lookahead(rest)) {
            let condition = self.parse(&rest[3..end], Ends { is_open_after: true, ..ends })?;
            if rest.starts_with("(?=") { &mut all } else { &mut none }.push(condition);
            rest = &rest[end + 1..];
        }
        all.push(self.parse(rest, ends)?);
        Ok(self.meet(&all, &none))
    }

    fn parse(&mut self, source: &str, ends: Ends) -> Outcome<Pattern> {
        self.check_limits()?;
        let flags = source.split("(?").skip(1).filter_map(|group| group.split([':', ')', '<']).next());
        let folds_case = flags.into_iter().any(|flags| flags.contains('i'));
        let properties: usize = [r"\p", r"\P", r"\w", r"\W"].iter().map(|sign| source.matches(sign).count()).sum();
        let costly = properties + if folds_case { source.matches('[').count() } else { 0 };
        if source.len() > MAX_BYTES || costly > MAX_COSTLY_CLASSES {
            return Err(Fault::Unenforceable("a regular expression is too large".into()));
        }
        let hir = regex_syntax::parse(source).map_err(|error| {
            // The fault comes last, after a drawing of its place.
            let message = error.to_string();
            let fault = message.lines().last().unwrap_or_default().trim_start_matches("error: ");
            Fault::Unenforceable(format!("{fault}, in /{source:.80}/"))
        })?;
        self.convert(&hir, Some(ends.is_open_before), Some(ends.is_open_after))
    }

    /// `before` is given if `hir` is at the start of the expression, and says whether any text may come before it.
    /// `after` is the same for its end.
    fn convert(&mut self, hir: &Hir, before: Option<bool>, after: Option<bool>) -> Outcome<Pattern> {
        let is_start = |hir: &Hir| matches!(hir.kind(), HirKind::Look(Look::Start));
        let is_end = |hir: &Hir| matches!(hir.kind(), HirKind::Look(Look::End));
        let unsupported = |what: &str| Fault::Unenforceable(format!("a regular expression has {what}"));
        let inner = match hir.kind() {
            HirKind::Capture(capture) => return self.convert(&capture.sub, before, after),
            HirKind::Alternation(choices) => {
                let choices: Outcome<Vec<_>> = choices.iter().map(|it| self.convert(it, before, after)).collect();
                return Ok(self.or(&choices?));
            }
            HirKind::Concat(parts) => {
                let starts = parts.iter().take_while(|part| before.is_some() && is_start(part)).count();
                let ends = parts[starts..].iter().rev().take_while(|part| after.is_some() && is_end(part)).count();
                let before = before.map(|is_open| is_open && starts == 0);
                let after = after.map(|is_open| is_open && ends == 0);
                let parts = &parts[starts..parts.len() - ends];
                if parts.is_empty() {
                    return self.convert(&Hir::empty(), before, after);
                }
                let convert = |(at, part)| {
                    self.convert(part, before.filter(|_| at == 0), after.filter(|_| at + 1 == parts.len()))
                };
                let parts: Outcome<Vec<_>> = parts.iter().enumerate().map(convert).collect();
                return Ok(self.concat(&parts?));
            }
            HirKind::Repetition(once) if once.max == Some(1) && !once.sub.properties().look_set().is_empty() => {
                let choices = [self.convert(&once.sub, before, after)?, self.convert(&Hir::empty(), before, after)?];
                return Ok(self.or(&choices));
            }
            HirKind::Repetition(repetition) => {
                let part = self.convert(&repetition.sub, None, None)?;
                self.repeat(part, repetition.min, repetition.max)
            }
            HirKind::Look(Look::Start) if before.is_some() => return self.convert(&Hir::empty(), None, after),
            HirKind::Look(Look::End) if after.is_some() => return self.convert(&Hir::empty(), before, None),
            HirKind::Look(_) => return Err(unsupported("a word boundary, or an anchor in its middle")),
            HirKind::Empty => Pattern::EMPTY,
            HirKind::Literal(bytes) => self.literal(&String::from_utf8_lossy(&bytes.0)),
            HirKind::Class(Class::Unicode(class)) => self.unicode_class(class),
            HirKind::Class(Class::Bytes(class)) => {
                self.unicode_class(&class.to_unicode_class().ok_or_else(|| unsupported("bytes that are no text"))?)
            }
        };
        let [before, after] = [before, after].map(|end| if end == Some(true) { Pattern::ANY } else { Pattern::EMPTY });
        Ok(self.concat(&[before, inner, after]))
    }
}

fn has_lookahead(source: &str) -> bool {
    source.starts_with("(?=") || source.starts_with("(?!")
}

/// The characters that are in no group, class or escape, and the parentheses that close the outermost groups.
fn top_level(source: &str) -> impl Iterator<Item = (usize, char)> {
    let mut groups = 0_usize;
    let mut classes = 0_usize;
    let mut is_escaped = false;
    source.char_indices().filter(move |&(_, character)| {
        if std::mem::take(&mut is_escaped) {
            return false;
        }
        match character {
            '\\' => is_escaped = true,
            '[' => classes += 1,
            ']' => classes = classes.saturating_sub(1),
            '(' if classes == 0 => groups += 1,
            ')' if classes == 0 => groups = groups.saturating_sub(1),
            _ => {}
        }
        groups == 0 && classes == 0
    })
}

/// From the syntax of JavaScript and Python to that of the `regex` crate.
fn translate(source: &str) -> String {
    let mut translated = String::new();
    let mut is_in_class = false;
    let mut rest = source;
    while let Some(character) = rest.chars().next() {
        let second = rest[character.len_utf8()..].chars().next();
        let mut length = character.len_utf8();
        if character == '\\' {
            length += second.map_or(0, char::len_utf8);
            if matches!(second, Some('p' | 'P' | 'x' | 'u')) && rest[length..].starts_with('{') {
                length = rest.find('}').map_or(rest.len(), |end| end + 1);
            }
        } else if is_in_class && rest.starts_with("[:") {
            let name = rest[2..].bytes().take_while(u8::is_ascii_lowercase).count();
            length = if rest[2 + name..].starts_with(":]") { name + 4 } else { length };
        } else if !is_in_class && rest.starts_with("[^]") && !rest[3..].contains(']') {
            length = 3;
        }
        let (piece, tail) = rest.split_at(length);
        rest = tail;
        translated += match (piece, is_in_class) {
            (r"\d", _) => "[0-9]",
            (r"\D", _) => "[^0-9]",
            (r"\w", _) => "[0-9A-Za-z_]",
            (r"\W", _) => "[^0-9A-Za-z_]",
            (r"\<", _) => "<",
            (r"\>", _) => ">",
            (r"\0", _) => r"\x00",
            (r"\Z", false) => "$",
            ("[^]", _) => "(?s:.)",
            ("{", false) if !begins_count(rest) => r"\{",
            ("{", false) if rest.starts_with(',') => "{0",
            (r"\b", true) => r"\x08",
            ("[", true) => r"\[",
            ("&", true) => r"\&",
            ("~", true) => r"\~",
            ("-", true) if translated.ends_with('-') && !translated.ends_with(r"\-") => r"\-",
            _ => piece,
        };
        let is_first = translated.ends_with("[]") || translated.ends_with("[^]");
        let is_escaped_bracket = translated.ends_with(r"\[]") || translated.ends_with(r"\[^]");
        is_in_class = piece == "[" || is_in_class && (piece != "]" || is_first && !is_escaped_bracket);
    }
    translated
}

/// Whether a brace before `rest` opens the bounds of a repetition.
fn begins_count(rest: &str) -> bool {
    let length = rest.bytes().take_while(|byte| byte.is_ascii_digit() || *byte == b',').count();
    length > 0 && rest[length..].starts_with('}')
}

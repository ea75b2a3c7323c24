//! Turns `append` and `pop` on a namespace's list into assignments, since MiniJinja's lists cannot change.

use minijinja::machinery::{Span, Token, tokenize};

use super::dialect::{failure, syntax};
use crate::Result;

/// Rewrites each tag that is `set x = a.b.append(c)`, `set x = a.b.pop()` or `set x = a.b.pop(0)`.
pub fn assign_changes(source: String) -> Result<String> {
    if !source.contains(".append(") && !source.contains(".pop(") {
        return Ok(source);
    }
    let mut rewritten = String::new();
    let mut copied = 0;
    let mut tag = Vec::new();
    for token in tokenize(&source, false, syntax()) {
        match token.map_err(failure)? {
            (Token::BlockStart, _) => tag.clear(),
            (Token::BlockEnd, _) => {
                if let Some(assignments) = assignments(&tag, &source) {
                    rewritten.extend([&source[copied..tag[0].1.start_offset as usize], &assignments]);
                    copied = tag[tag.len() - 1].1.end_offset as usize;
                }
            }
            token => tag.push(token),
        }
    }
    Ok(rewritten + &source[copied..])
}

/// What replaces the words of `tag`, if it changes a list. It ends that tag and begins another.
fn assignments(tag: &[(Token<'_>, Span)], source: &str) -> Option<String> {
    use Token::{Assign, Dot, Ident, Int, ParenClose, ParenOpen};
    let tokens = Vec::from_iter(tag.iter().map(|(token, _)| token));
    let [Ident("set"), Ident(target), Assign, Ident(namespace), Dot, Ident(key), Dot, call @ ..] = &tokens[..] else {
        return None;
    };
    let list = format!("{namespace}.{key}");
    match call {
        [Ident("pop"), ParenOpen, ParenClose] => {
            Some(format!("set {target} = {list}[-1] %}}{{% set {list} = {list}[:-1]"))
        }
        [Ident("pop"), ParenOpen, Int(0), ParenClose] => {
            Some(format!("set {target} = {list}[0] %}}{{% set {list} = {list}[1:]"))
        }
        [Ident("append"), ParenOpen, item @ .., ParenClose] if stays_in_parentheses(item) => {
            let [(_, open), .., (_, close)] = &tag[tag.len() - item.len() - 2..] else { return None };
            let item = &source[open.end_offset as usize..close.start_offset as usize];
            Some(format!("set {list} = {list} + [{item}] %}}{{% set {target} = none"))
        }
        _ => None,
    }
}

/// False for the middle of `append(a) or f(b)`.
fn stays_in_parentheses(tokens: &[&Token<'_>]) -> bool {
    let step = |token: &&Token<'_>| {
        isize::from(matches!(token, Token::ParenOpen)) - isize::from(matches!(token, Token::ParenClose))
    };
    tokens.iter().map(step).try_fold(0_usize, usize::checked_add_signed).is_some()
}

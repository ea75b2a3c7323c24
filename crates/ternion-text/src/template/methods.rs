//! Python's methods, where `minijinja_contrib` lacks them, differs from Python or takes no fuel.

use std::collections::HashSet;

use minijinja::formatting::{self, FormatStyle};
use minijinja::value::{Kwargs, Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat::unknown_method_callback;

use super::dialect::{invalid, pay_for};

pub fn call(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), method) {
        (Some(text), "strip" | "lstrip" | "rstrip") => strip(state, text, method, arguments),
        (Some(text), "split" | "rsplit") => split(state, text, method == "rsplit", arguments),
        (Some(text), "splitlines") => split_lines(state, text, arguments),
        (Some(text), "partition" | "rpartition") => {
            let (separator,): (&str,) = from_args(arguments)?;
            let parts = |(before, after)| [before, separator, after];
            let parts = match method {
                "partition" => text.split_once(separator).map_or([text, "", ""], parts),
                _ => text.rsplit_once(separator).map_or(["", "", text], parts),
            };
            Ok(Tuple::from(parts.map(Value::from)).into())
        }
        (Some(text), "removeprefix" | "removesuffix") => {
            let (affix,): (&str,) = from_args(arguments)?;
            let rest = if method == "removeprefix" { text.strip_prefix(affix) } else { text.strip_suffix(affix) };
            Ok(rest.unwrap_or(text).into())
        }
        (Some(text), "find" | "rfind") if arguments.len() == 2 => {
            let (_, start): (&str, usize) = from_args(arguments)?;
            let rest = Value::from(text.chars().skip(start).collect::<String>());
            let at = unknown_method_callback(state, &rest, method, &arguments[..1])?;
            Ok(at.as_usize().map_or(at, |at| (start + at).into()))
        }
        (Some(_), "index" | "rindex") => {
            let at = call(state, value, &method.replace("index", "find"), arguments)?;
            if at.as_i64() == Some(-1) { Err(invalid("substring not found")) } else { Ok(at) }
        }
        (Some(text), "title") => from_args(arguments).map(|()| title(text).into()),
        (Some(text), "format") => format(state, FormatStyle::StrFormat, text, arguments),
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted,): (&Value,) = from_args(arguments)?;
            let at = value.try_iter()?.position(|item| item == *wanted);
            at.map(Value::from).ok_or_else(|| invalid("the value is not in the list"))
        }
        _ => unknown_method_callback(state, value, method, arguments),
    }
}

/// Pays first for the most that it could make: any number may be a width, and any field the longest argument.
pub fn format(state: &State, style: FormatStyle, pattern: &str, arguments: &[Value]) -> Result<Value, Error> {
    let numbers = pattern.split(|character: char| !character.is_ascii_digit()).filter(|digits| !digits.is_empty());
    let widths = numbers.map(|digits| digits.parse().unwrap_or(usize::MAX)).fold(0, usize::saturating_add);
    let longest = arguments.iter().map(|argument| argument.to_string().len()).max().unwrap_or(0);
    pay_for(state, pattern.matches(['{', '%']).count().saturating_mul(longest).saturating_add(widths))?;
    formatting::format(style, pattern, arguments).map(Value::from)
}

/// Python also counts the separators of files, groups, records and units.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

fn strip(state: &State, mut text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let (listed,): (Option<&str>,) = from_args(arguments)?;
    pay_for(state, listed.map_or(0, str::len))?;
    let listed: Option<HashSet<char>> = listed.map(|listed| listed.chars().collect());
    let is_stripped = |character| listed.as_ref().map_or(is_space(character), |listed| listed.contains(&character));
    if method != "rstrip" {
        text = text.trim_start_matches(is_stripped);
    }
    if method != "lstrip" {
        text = text.trim_end_matches(is_stripped);
    }
    Ok(text.into())
}

fn split(state: &State, text: &str, backwards: bool, arguments: &[Value]) -> Result<Value, Error> {
    let (separator, most, named): (Option<&str>, Option<i64>, Kwargs) = from_args(arguments)?;
    let (separator, most) = (separator.or(named.get("sep")?), most.or(named.get("maxsplit")?));
    named.assert_all_used()?;
    if separator == Some("") {
        return Err(invalid("the separator is empty"));
    }
    let mut cuts = most.and_then(|most| usize::try_from(most).ok()).unwrap_or(usize::MAX);
    let (mut parts, mut rest) = (Vec::new(), text);
    loop {
        // With no separator, a run of white space is one, and there are no empty parts.
        if separator.is_none() {
            rest = if backwards { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
        }
        let cut = match (separator, backwards) {
            _ if cuts == 0 => None,
            (Some(separator), false) => rest.split_once(separator),
            (Some(separator), true) => rest.rsplit_once(separator).map(|(rest, part)| (part, rest)),
            (None, false) => rest.split_once(is_space),
            (None, true) => rest.rsplit_once(is_space).map(|(rest, part)| (part, rest)),
        };
        let Some((part, remainder)) = cut else { break };
        state.consume_fuel(1)?;
        parts.push(Value::from(part));
        (rest, cuts) = (remainder, cuts - 1);
    }
    parts.extend((separator.is_some() || !rest.is_empty()).then(|| rest.into()));
    if backwards {
        parts.reverse();
    }
    Ok(parts.into())
}

fn split_lines(state: &State, mut text: &str, arguments: &[Value]) -> Result<Value, Error> {
    const LINE_ENDS: [char; 10] =
        ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    let (keeps_ends,): (Option<bool>,) = from_args(arguments)?;
    let mut lines = Vec::new();
    while !text.is_empty() {
        state.consume_fuel(1)?;
        let (at, end) = text.match_indices(LINE_ENDS).next().unwrap_or((text.len(), ""));
        let next = at + if text[at..].starts_with("\r\n") { 2 } else { end.len() };
        lines.push(Value::from(&text[..if keeps_ends == Some(true) { next } else { at }]));
        text = &text[next..];
    }
    Ok(lines.into())
}

/// Unlike the filter of this name, it starts a word after anything that is not a letter.
fn title(text: &str) -> String {
    let (mut titled, mut is_in_word) = (String::new(), false);
    for character in text.chars() {
        match is_in_word {
            true => titled.extend(character.to_lowercase()),
            false => titled.extend(character.to_uppercase()),
        }
        is_in_word = character.is_lowercase() || character.is_uppercase();
    }
    titled
}

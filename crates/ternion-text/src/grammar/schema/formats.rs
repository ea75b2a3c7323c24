//! The `format`s of strings that are enforced. The standard makes any other a mere note.

const DATE: &str = concat!(
    r"(\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)",
    // Leap years.
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)",
);
const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)";
const DURATION_TIME: &str = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)";
const LABEL: &str = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
const ATOM: &str = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+";
const OCTET: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
const HEX: &str = "[0-9A-Fa-f]";

/// A regular expression for the whole string.
pub fn regex(format: &str) -> Option<String> {
    Some(match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}[Tt]{TIME}"),
        "duration" => format!(r"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({DURATION_TIME})?|{DURATION_TIME}|\d+W)"),
        "email" => format!(r"{ATOM}(\.{ATOM})*@{LABEL}(\.{LABEL})*"),
        "hostname" => format!(r"{LABEL}(\.{LABEL})*"),
        "ipv4" => format!(r"({OCTET}\.){{3}}{OCTET}"),
        "ipv6" => ipv6(),
        "uuid" => format!("{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        "uri" => uri(),
        _ => return None,
    })
}

/// Eight groups, or at most seven around `::`.
fn ipv6() -> String {
    let groups = |least: usize, most: usize| match most {
        0 => String::new(),
        _ => format!("({HEX}{{1,4}}(:{HEX}{{1,4}}){{{},{}}}){}", least.max(1) - 1, most - 1, ["?", ""][least.min(1)]),
    };
    let shortened = (0..8).map(|before| format!("|{}::{}", groups(before, before), groups(0, 7 - before)));
    format!("({}{})", groups(8, 8), shortened.collect::<String>())
}

/// As in RFC 3986.
fn uri() -> String {
    let character = |more: &str| format!("([A-Za-z0-9._~!$&'()*+,;={more}-]|%{HEX}{HEX})");
    let [host, user, segment, path, query] = ["", ":", ":@", ":@/", ":@/?"].map(character);
    let authority = format!(r"({user}*@)?({host}*|\[{}\])(:\d*)?", ipv6());
    format!(r"[A-Za-z][A-Za-z0-9+.-]*:(//{authority}(/{path}*)?|/?({segment}{path}*)?)(\?{query}*)?(#{query}*)?")
}

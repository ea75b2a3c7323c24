//! Numbers in decimal notation, as patterns. Each of these only makes sense of well-formed numbers with no exponent.

use serde_json::Number;

use crate::grammar::meter::{Fault, Outcome};
use crate::grammar::pattern::{Pattern, Patterns};

/// derivre works out remainders in 32 bits.
const MAX_DIVISOR_DIGITS: usize = 8;

pub const WHOLE: &str = r"-?[0-9]+(\.0+)?";

/// With no exponent, and no zeros at the end of its fraction.
pub fn decimal(number: &Number) -> Option<String> {
    let float = || number.as_f64().filter(|it| it.is_finite()).map(|float| (float + 0.0).to_string());
    number.as_i128().map(|whole| whole.to_string()).or_else(float)
}

/// With enough zeros for [`multiples`], which needs all of its divisor's places.
pub fn padded(decimal: &str) -> String {
    format!("{decimal}{}{}", if decimal.contains('.') { "" } else { "." }, "0".repeat(MAX_DIVISOR_DIGITS))
}

pub fn equal_to(patterns: &mut Patterns<'_>, decimal: &str) -> Outcome<Pattern> {
    let zeros = patterns.regex(if decimal.contains('.') { "0*" } else { r"(\.0+)?" })?;
    let digits = patterns.literal(decimal);
    Ok(patterns.concat(&[digits, zeros]))
}

pub fn at_least(patterns: &mut Patterns<'_>, bound: &str, is_exclusive: bool) -> Outcome<Pattern> {
    let Some(magnitude) = bound.strip_prefix('-') else { return magnitudes_from(patterns, bound, is_exclusive) };
    let too_low = [patterns.literal("-"), magnitudes_from(patterns, magnitude, !is_exclusive)?];
    let too_low = patterns.concat(&too_low);
    let any = patterns.regex(r"[-.0-9]+")?;
    Ok(patterns.meet(&[any], &[too_low]))
}

pub fn at_most(patterns: &mut Patterns<'_>, bound: &str, is_exclusive: bool) -> Outcome<Pattern> {
    let too_high = at_least(patterns, bound, !is_exclusive)?;
    let any = patterns.regex(r"[-.0-9]+")?;
    Ok(patterns.meet(&[any], &[too_high]))
}

/// The numbers without a sign from `bound` up. A greater one is longer, or has a greater digit where it first differs.
fn magnitudes_from(patterns: &mut Patterns<'_>, bound: &str, is_exclusive: bool) -> Outcome<Pattern> {
    let (whole, fraction) = bound.split_once('.').unwrap_or((bound, ""));
    let digit = patterns.class(&[('0', '9')]);
    let digits = patterns.repeat(digit, 0, None);
    let any_fraction = patterns.regex(r"(\.[0-9]+)?")?;
    let differ_here = |patterns: &mut Patterns<'_>, own: u8, if_greater: Pattern, if_same: Pattern| {
        let greater = [patterns.class(&[(char::from(own + 1), '9')]), if_greater];
        let same = [patterns.class(&[(char::from(own), char::from(own))]), if_same];
        let choices = [patterns.concat(&greater), patterns.concat(&same)];
        patterns.or(&choices)
    };
    let mut greater = patterns.regex("0*[1-9][0-9]*")?;
    for own in fraction.bytes().rev() {
        greater = differ_here(patterns, own, digits, greater);
    }
    let point = patterns.literal(".");
    greater = patterns.concat(&[point, greater]);
    for (places, own) in (0..).zip(whole.bytes().rev()) {
        let rest = [patterns.repeat(digit, places, Some(places)), any_fraction];
        let rest = patterns.concat(&rest);
        greater = differ_here(patterns, own, rest, greater);
    }
    let longer = [patterns.repeat(digit, whole.len() as u32 + 1, None), any_fraction];
    let equal = if is_exclusive { Pattern::NOTHING } else { equal_to(patterns, bound)? };
    let choices = [greater, patterns.concat(&longer), equal];
    Ok(patterns.or(&choices))
}

pub fn multiples(patterns: &mut Patterns<'_>, divisor: &str) -> Outcome<Pattern> {
    let (whole, fraction) = divisor.split_once('.').unwrap_or((divisor, ""));
    let digits = format!("{whole}{fraction}");
    let digits = digits.trim_start_matches('0');
    if digits.is_empty() || divisor.starts_with('-') {
        return Err(Fault::Invalid("`multipleOf` must be greater than zero".into()));
    }
    if digits.len().max(fraction.len()) > MAX_DIVISOR_DIGITS {
        return Err(Fault::Unenforceable(format!("it has more than {MAX_DIVISOR_DIGITS} digits")));
    }
    if digits == "1" && !fraction.is_empty() {
        return patterns.regex(&format!(r"-?[0-9]+(\.[0-9]{{1,{}}}0*)?", fraction.len()));
    }
    let mut divisor: u32 = digits.parse().expect("they are few");
    let multiple = patterns.multiple_of(divisor, fraction.len() as u32);
    let sign = patterns.regex("-?")?;
    if fraction.is_empty() {
        let zeros = patterns.regex(r"(\.0+)?")?;
        return Ok(patterns.concat(&[sign, multiple, zeros]));
    }
    let with_point = patterns.regex(r"[0-9]+\.[0-9]+")?;
    let padded = [patterns.meet(&[multiple, with_point], &[]), patterns.regex("0*")?];
    let mut choices = vec![multiple, patterns.concat(&padded)];
    // A fraction may have fewer places than the divisor's. Each zero that it leaves off brings a two and a five.
    for places in (1..fraction.len() as u32).rev() {
        divisor /= [2, 5].into_iter().filter(|&factor| divisor.is_multiple_of(factor)).product::<u32>();
        choices.push(patterns.multiple_of(divisor, places));
    }
    let magnitude = patterns.or(&choices);
    Ok(patterns.concat(&[sign, magnitude]))
}

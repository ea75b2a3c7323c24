//! The grammar of an answer whose messages each have a header, as in Harmony.

use super::cfg::{Cfg, Symbol};
use super::pattern::Pattern;
use crate::form::{Definition, Headers};

/// What an answer may end with. What it may not is [`Symbol::NOTHING`].
pub struct Endings {
    /// With their own headers.
    pub calls: Symbol,
    pub formatted: Symbol,
    /// Whether prose will do, also before calls.
    pub takes_prose: bool,
}

/// A thought if the model likes, and then one of `endings`. Unless the answer `starts_in_header`, it goes on from a
/// message of prose.
pub fn answer(
    cfg: &mut Cfg<'_>,
    form: &Definition,
    headers: &Headers,
    starts_in_header: bool,
    endings: Endings,
) -> Symbol {
    let Endings { calls, formatted, takes_prose } = endings;
    let patterns = &mut cfg.patterns;
    // With a marker inside it, a message could go on as another that nothing binds.
    let marked = patterns.containing(form.controls);
    let thinking = patterns.meet(&[], &[marked]);
    let calling = patterns.containing(&[form.controls, form.openers].concat());
    let prose = if takes_prose { patterns.meet(&[], &[calling]) } else { Pattern::NOTHING };
    let gap = patterns.literal(headers.gap);
    let closer = patterns.literal(headers.closer);
    let closer = patterns.repeat(closer, 0, Some(1));
    let last_prose = patterns.concat(&[prose, closer]);
    let formatted =
        if headers.closer.is_empty() { formatted } else { cfg.sequence(&[formatted, Symbol::Lexeme(closer)]) };
    let patterns = &mut cfg.patterns;
    if !starts_in_header {
        let before_calls = if takes_prose { patterns.concat(&[prose, gap]) } else { gap };
        return cfg.choice(vec![
            vec![formatted],
            vec![Symbol::Lexeme(last_prose)],
            vec![Symbol::Lexeme(before_calls), calls],
        ]);
    }

    let answer_headers: Vec<_> = headers.answers.iter().map(|header| patterns.literal(header)).collect();
    let answer_header = patterns.or(&answer_headers);
    let [thought_header, preamble_header] = [headers.thought, headers.preamble].map(|header| patterns.literal(header));
    let thought = Symbol::Lexeme(patterns.concat(&[thought_header, thinking, gap]));
    let preamble = Symbol::Lexeme(patterns.concat(&[preamble_header, prose, gap]));
    let prose = Symbol::Lexeme(patterns.concat(&[answer_header, last_prose]));
    let last = cfg.choice(vec![vec![Symbol::Lexeme(answer_header), formatted], vec![prose], vec![calls]]);
    let parts = [cfg.optional(thought), cfg.optional(preamble), last];
    cfg.sequence(&parts)
}

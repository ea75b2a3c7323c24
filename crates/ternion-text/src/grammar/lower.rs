//! From a grammar to llguidance's symbols and lexemes.

use std::collections::HashMap;

use llguidance::api::GrammarInit;
use llguidance::derivre::RegexAst;
use llguidance::earley::lexerspec::LexerSpec;
use llguidance::earley::{Grammar, SymIdx, SymbolProps};

use super::cfg::{Cfg, Rule, Symbol, too_large};
use super::meter::{Fault, Outcome};
use super::width::Items;

/// llguidance numbers its symbols with 16 bits.
const MAX_SYMBOLS: usize = 60_000;
/// Each state of the lexer has a bit for each.
const MAX_LEXEMES: usize = 8_000;
/// Those of all rules together.
const MAX_PARTS: usize = 500_000;

/// llguidance reports a capture whose name starts like this each time that it is matched. The set's number follows.
pub const SET_CAPTURE: &str = "__LIST_APPEND:";

pub struct Lowered {
    pub grammar: GrammarInit,
    /// See [`Items::width`].
    pub width: usize,
}

/// The grammar of `start`, which has a text, without the choices that have none.
pub fn lower(cfg: &mut Cfg<'_>, start: Symbol) -> Outcome<Lowered> {
    expand_repeats(cfg)?;
    let productive = cfg.productive_rules()?;
    let mut lexer = LexerSpec::new().map_err(internal)?;
    lexer.setup_lexeme_class(RegexAst::NoMatch).map_err(internal)?;
    let mut grammar = Grammar::new(None);
    let root = grammar.fresh_symbol_ext("start", SymbolProps { is_start: true, ..SymbolProps::default() });
    let mut lowering = Lowering { grammar, symbols: HashMap::new(), pending: Vec::new(), items: Items::default() };
    lowering.add_rule(root, &[start])?;

    let mut built = HashMap::new();
    while let Some((symbol, index)) = lowering.pending.pop() {
        cfg.check_limits()?;
        if lowering.grammar.num_symbols() > MAX_SYMBOLS || lexer.lexemes.len() > MAX_LEXEMES {
            return Err(too_large());
        }
        match symbol {
            Symbol::Rule(rule) => {
                let Rule::Choice(choices) = cfg.rules[rule].clone() else { unreachable!("repeats were expanded") };
                for parts in choices {
                    let have_text: Outcome<Vec<_>> = parts.iter().map(|&it| cfg.has_text(it, &productive)).collect();
                    if !have_text?.contains(&false) {
                        lowering.add_rule(index, &parts)?;
                    }
                }
            }
            Symbol::Set(_) => lowering.add_rule(index, &[cfg.literal("[")])?,
            Symbol::Lexeme(pattern) | Symbol::Lazy(pattern) => {
                let regex = RegexAst::ExprRef(cfg.patterns.lower(pattern, &mut lexer.regex_builder, &mut built)?);
                let lexeme = match symbol == Symbol::Lazy(pattern) {
                    true => lexer.add_rx_and_stop(String::new(), regex, RegexAst::EmptyString, true, usize::MAX, false),
                    false => lexer.add_greedy_lexeme(String::new(), regex, false, None, usize::MAX),
                };
                let lexeme = lexeme.map_err(internal)?;
                if lexer.is_nullable(lexeme) {
                    lowering.items.add_choice(index.as_usize(), std::iter::empty());
                }
                lowering.grammar.make_terminal(index, lexeme, &lexer).map_err(internal)?;
            }
        }
    }
    let width = lowering.items.width(lowering.grammar.num_symbols(), cfg.patterns.meter)?;
    Ok(Lowered { grammar: GrammarInit::Internal(lowering.grammar, lexer), width })
}

struct Lowering {
    grammar: Grammar,
    symbols: HashMap<Symbol, SymIdx>,
    /// Those that are named and not yet defined.
    pending: Vec<(Symbol, SymIdx)>,
    items: Items,
}

impl Lowering {
    fn add_rule(&mut self, head: SymIdx, parts: &[Symbol]) -> Outcome<()> {
        if self.items.count() + parts.len() > MAX_PARTS {
            return Err(too_large());
        }
        let parts: Vec<_> = parts.iter().filter(|&&part| part != Symbol::EMPTY).map(|&part| self.index(part)).collect();
        self.items.add_choice(head.as_usize(), parts.iter().map(SymIdx::as_usize));
        self.grammar.add_rule(head, parts).map_err(internal)
    }

    fn index(&mut self, symbol: Symbol) -> SymIdx {
        *self.symbols.entry(symbol).or_insert_with(|| {
            let capture_name = if let Symbol::Set(set) = symbol { Some(format!("{SET_CAPTURE}{set}")) } else { None };
            let index = self.grammar.fresh_symbol_ext("", SymbolProps { capture_name, ..SymbolProps::default() });
            self.pending.push((symbol, index));
            index
        })
    }
}

fn expand_repeats(cfg: &mut Cfg<'_>) -> Outcome<()> {
    for rule in 0..cfg.rules.len() {
        let Rule::Repeat(part, min, max) = cfg.rules[rule] else { continue };
        cfg.check_limits()?;
        let first = exactly(cfg, part, min);
        cfg.rules[rule] = Rule::Choice(match max {
            Some(max) => vec![vec![first, at_most(cfg, part, max - min)]],
            // An Earley parser takes left recursion in constant time.
            None => vec![vec![first], vec![Symbol::Rule(rule), part]],
        });
    }
    Ok(())
}

/// Counts go by pairs, and pairs of pairs, so that the rules grow with their logarithm.
fn exactly(cfg: &mut Cfg<'_>, part: Symbol, count: u32) -> Symbol {
    if count < 2 {
        return if count == 0 { Symbol::EMPTY } else { part };
    }
    let pair = cfg.sequence(&[part, part]);
    let parts = [exactly(cfg, pair, count / 2), exactly(cfg, part, count % 2)];
    cfg.sequence(&parts)
}

/// Each count has one parse.
fn at_most(cfg: &mut Cfg<'_>, part: Symbol, count: u32) -> Symbol {
    if count == 0 {
        return Symbol::EMPTY;
    }
    if count.is_multiple_of(2) {
        let rest = at_most(cfg, part, count - 1);
        return cfg.choice(vec![Vec::new(), vec![part, rest]]);
    }
    let pair = cfg.sequence(&[part, part]);
    let parts = [at_most(cfg, pair, count / 2), cfg.optional(part)];
    cfg.sequence(&parts)
}

fn internal(cause: impl ToString) -> Fault {
    Fault::Invalid(cause.to_string())
}

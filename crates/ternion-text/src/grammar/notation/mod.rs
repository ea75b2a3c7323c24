//! Compiles a grammar that a user wrote, in Lark or in llama.cpp's GBNF.
//!
//! Its rules have names of their own and can name nothing else, so it cannot reach the grammar around it.

mod cursor;
mod gbnf;
mod lark;

use std::collections::HashMap;
use std::rc::Rc;

use serde_json::Value;

use super::cfg::{Cfg, Flattening, Symbol};
use super::meter::{Fault, Outcome, attempt};
use super::pattern::{Node, Pattern};
use super::schema;

/// Of the parts of a terminal, with those of the terminals that it names.
const MAX_DEPTH: usize = 1_000;

enum Expression {
    Name(String),
    Pattern(Pattern),
    Sequence(Vec<Expression>),
    Choice(Vec<Expression>),
    Repeat(Box<Expression>, u32, Option<u32>),
    And(Vec<Expression>),
    Not(Box<Expression>),
    Json(Value),
}

#[derive(Default)]
struct Definitions {
    start: &'static str,
    rules: HashMap<String, Rc<Expression>>,
    terminals: HashMap<String, Rc<Expression>>,
    /// What may stand between terminals.
    ignored: Vec<Expression>,
    /// Whether it has terminals, each of which takes the longest text that it can.
    has_lexer: bool,
}

/// With `is_escaped`, the texts are written as they would be inside a JSON string.
pub fn compile(cfg: &mut Cfg<'_>, source: &str, is_escaped: bool) -> Outcome<Symbol> {
    let source = source.trim_start_matches('\u{feff}');
    let parse = if gbnf::is_gbnf(source) { gbnf::parse } else { lark::parse };
    let definitions = parse(source, &mut cfg.patterns)?;
    let mut compiler = Compiler::new(cfg, &definitions, is_escaped, false);
    let start = compiler.start()?;

    // One lexeme is the fastest, and does not depend on where its terminals end.
    let mut flattening = Flattening::default();
    let whole = cfg.flatten(start, &mut flattening)?;
    if !flattening.is_inexact && attempt(cfg.patterns.is_void(whole))?.is_ok() {
        return Ok(Symbol::Lexeme(whole));
    }
    // The lexer never goes back, and so would take the backslash of the next terminal for one of its own.
    if is_escaped || !definitions.has_lexer {
        return Compiler::new(cfg, &definitions, is_escaped, true).start();
    }
    Ok(start)
}

struct Compiler<'a, 'meter> {
    cfg: &'a mut Cfg<'meter>,
    definitions: &'a Definitions,
    is_escaped: bool,
    /// Whether each character is a lexeme.
    is_scannerless: bool,
    /// What may follow each terminal.
    ignored: Symbol,
    rules: HashMap<String, usize>,
    undefined: Vec<(Rc<Expression>, usize)>,
    terminals: HashMap<String, Pattern>,
    spelled: HashMap<Pattern, Symbol>,
}

impl<'a, 'meter> Compiler<'a, 'meter> {
    fn new(cfg: &'a mut Cfg<'meter>, definitions: &'a Definitions, is_escaped: bool, is_scannerless: bool) -> Self {
        Self {
            cfg,
            definitions,
            is_escaped,
            is_scannerless,
            ignored: Symbol::EMPTY,
            rules: HashMap::new(),
            undefined: Vec::new(),
            terminals: HashMap::new(),
            spelled: HashMap::new(),
        }
    }

    fn start(&mut self) -> Outcome<Symbol> {
        let ignored = self.patterns(&self.definitions.ignored, 0)?;
        if !ignored.is_empty() {
            let ignored = self.cfg.patterns.or(&ignored);
            let ignored = self.lexeme(ignored)?;
            self.ignored = self.cfg.repeat(ignored, 0, None);
        }
        let start = self.symbol(&Expression::Name(self.definitions.start.into()))?;
        while let Some((expression, rule)) = self.undefined.pop() {
            let body = self.symbol(&expression)?;
            self.cfg.define(rule, body);
        }
        Ok(start)
    }

    fn symbols(&mut self, expressions: &[Expression]) -> Outcome<Vec<Symbol>> {
        expressions.iter().map(|expression| self.symbol(expression)).collect()
    }

    fn symbol(&mut self, expression: &Expression) -> Outcome<Symbol> {
        self.cfg.check_limits()?;
        let terminal = match expression {
            Expression::Name(name) if self.definitions.rules.contains_key(name) => {
                return Ok(Symbol::Rule(*self.rules.entry(name.clone()).or_insert_with(|| {
                    let rule = self.cfg.declare();
                    self.undefined.push((self.definitions.rules[name].clone(), rule));
                    rule
                })));
            }
            Expression::Sequence(parts) => return self.symbols(parts).map(|parts| self.cfg.sequence(&parts)),
            Expression::Choice(choices) => return self.symbols(choices).map(|choices| self.cfg.any_of(choices)),
            Expression::Repeat(part, min, max) => return self.symbol(part).map(|it| self.cfg.repeat(it, *min, *max)),
            Expression::Json(_) if self.is_escaped => {
                return Err(Fault::Unenforceable("`%json` cannot be used in a tool's input".into()));
            }
            Expression::Json(schema) => {
                schema::compile(self.cfg, schema, schema::Options { is_strict: true, arguments: None })?.0
            }
            Expression::Name(_) | Expression::Pattern(_) | Expression::And(_) | Expression::Not(_) => {
                let pattern = self.pattern(expression, 0)?;
                self.lexeme(pattern)?
            }
        };
        Ok(self.cfg.sequence(&[terminal, self.ignored]))
    }

    fn lexeme(&mut self, pattern: Pattern) -> Outcome<Symbol> {
        self.cfg.patterns.is_void(pattern)?;
        if self.is_scannerless { self.spell_out(pattern) } else { self.whole_lexeme(pattern) }
    }

    fn whole_lexeme(&mut self, pattern: Pattern) -> Outcome<Symbol> {
        let pattern = if self.is_escaped { self.cfg.patterns.escape(pattern)? } else { pattern };
        self.cfg.patterns.is_void(pattern)?;
        Ok(Symbol::Lexeme(pattern))
    }

    /// Rules for `pattern`, whose lexemes are single characters.
    fn spell_out(&mut self, pattern: Pattern) -> Outcome<Symbol> {
        if let Some(&symbol) = self.spelled.get(&pattern) {
            return Ok(symbol);
        }
        self.cfg.check_limits()?;
        let node = self.cfg.patterns.node(pattern);
        let mut each = |parts: &[Pattern]| parts.iter().map(|&it| self.spell_out(it)).collect::<Outcome<Vec<_>>>();
        let symbol = match &*node {
            Node::Concat(parts) => each(parts).map(|parts| self.cfg.sequence(&parts))?,
            Node::Or(choices) => each(choices).map(|choices| self.cfg.any_of(choices))?,
            &Node::Repeat(part, min, max) => self.spell_out(part).map(|part| self.cfg.repeat(part, min, max))?,
            Node::Class(_) => self.whole_lexeme(pattern)?,
            Node::Literal(text) => {
                let characters: Vec<_> = text.chars().map(|it| self.cfg.patterns.class(&[(it, it)])).collect();
                let characters: Outcome<Vec<_>> = characters.into_iter().map(|it| self.spell_out(it)).collect();
                self.cfg.sequence(&characters?)
            }
            Node::Meet(..) | Node::MultipleOf(..) | Node::Bytes => {
                return Err(Fault::Unenforceable("a tool's recursive grammar cannot have `&` or `~`".into()));
            }
        };
        self.spelled.insert(pattern, symbol);
        Ok(symbol)
    }

    fn patterns(&mut self, expressions: &[Expression], depth: usize) -> Outcome<Vec<Pattern>> {
        expressions.iter().map(|expression| self.pattern(expression, depth)).collect()
    }

    /// For a terminal, or a part of one.
    fn pattern(&mut self, expression: &Expression, depth: usize) -> Outcome<Pattern> {
        self.cfg.check_limits()?;
        let depth = depth + 1;
        match expression {
            Expression::Pattern(pattern) => Ok(*pattern),
            Expression::Name(name) => self.terminal(name, depth),
            Expression::Sequence(parts) => self.patterns(parts, depth).map(|parts| self.cfg.patterns.concat(&parts)),
            Expression::Choice(choices) => self.patterns(choices, depth).map(|choices| self.cfg.patterns.or(&choices)),
            Expression::And(parts) => self.patterns(parts, depth).map(|parts| self.cfg.patterns.meet(&parts, &[])),
            Expression::Not(part) => self.pattern(part, depth).map(|part| self.cfg.patterns.meet(&[], &[part])),
            Expression::Repeat(part, min, max) => {
                self.pattern(part, depth).map(|part| self.cfg.patterns.repeat(part, *min, *max))
            }
            Expression::Json(_) => Err(Fault::Invalid("a terminal cannot have `%json`".into())),
        }
    }

    fn terminal(&mut self, name: &str, depth: usize) -> Outcome<Pattern> {
        if let Some(&pattern) = self.terminals.get(name) {
            return Ok(pattern);
        }
        let invalid = |problem: &str| Err(Fault::Invalid(format!("`{name:.60}` {problem}")));
        let pattern = match self.definitions.terminals.get(name) {
            Some(_) if depth > MAX_DEPTH => return invalid("is a terminal that names itself, or is nested too deep"),
            Some(expression) => self.pattern(expression, depth)?,
            None if self.definitions.rules.contains_key(name) => {
                return invalid("is a rule, which no terminal can name");
            }
            None => return invalid("is not defined"),
        };
        // Those that it names may have been made before, and then added nothing to `depth`.
        if self.cfg.patterns.depth(pattern) > MAX_DEPTH {
            return invalid("is nested too deep");
        }
        self.terminals.insert(name.into(), pattern);
        Ok(pattern)
    }
}

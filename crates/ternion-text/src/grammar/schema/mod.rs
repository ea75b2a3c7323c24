//! Compiles a JSON Schema to a grammar. Whatever the grammar lets through fits the schema, but for the gaps that it names.
//!
//! `read` makes a formula of the schema, `solver` and `subtract` turn each value's formula into a union of shapes, and
//! `write` and `object` make rules of those.

mod evaluation;
mod formats;
mod mistakes;
mod number;
mod object;
mod read;
mod references;
mod shape;
mod solver;
mod subtract;
mod syntax;
mod term;
mod write;

use serde_json::Value;

use self::read::Keywords;
use self::solver::Solver;
pub use self::syntax::{Level, Style};
use self::term::Terms;
pub use self::write::Signs;
use self::write::Writer;
use super::cfg::{Cfg, Symbol};
use super::meter::{Fault, Outcome};
use crate::form::Syntax;

#[derive(Clone, Copy)]
pub struct Options {
    /// Refuses a schema with a keyword that cannot be enforced.
    pub is_strict: bool,
    /// Given for a tool's arguments, which are an object.
    pub arguments: Option<Syntax>,
}

/// The symbol for `schema`, and the keywords that it does not enforce.
pub fn compile(cfg: &mut Cfg<'_>, schema: &Value, options: Options) -> Outcome<(Symbol, Vec<&'static str>)> {
    schema.as_object().map(mistakes::check_root).transpose()?;
    let allows_objects =
        |types: &Value| *types == "object" || types.as_array().is_some_and(|it| it.contains(&"object".into()));
    if options.arguments.is_some() && !schema.given("type").is_none_or(allows_objects) {
        return Err(Fault::Invalid("a tool's parameters must have the type `object`".into()));
    }
    let mut terms = Terms::new();
    let root = read::read(schema, options.arguments.is_some(), &mut terms, &mut cfg.patterns)?;
    let (symbol, gaps) = Writer::write(Solver::new(cfg, terms), root, schema, options.arguments.unwrap_or_default())?;
    match gaps.first() {
        Some(gap) if options.is_strict => Err(Fault::Unenforceable(format!("`{}`: {}", gap.keyword, gap.reason))),
        Some(_) | None => Ok((symbol, gaps.iter().map(|gap| gap.keyword).collect())),
    }
}

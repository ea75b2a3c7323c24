//! Jinja as transformers sets it up: its syntax, filters, tests, functions and errors.

use std::collections::BTreeMap;
use std::error::Error as _;

use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::tojson::tojson;
use super::{filters, methods};

/// The filter that stands in for `%` after a string.
pub const PERCENT: &str = "$percent";

/// What a template passes to `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

pub fn syntax() -> SyntaxConfig {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().expect("the delimiters are the usual ones")
}

pub fn environment(special_tokens: &BTreeMap<String, String>) -> Environment<'static> {
    let mut environment = Environment::new();
    // This has errors name what is undefined.
    environment.set_debug(true);
    // These build values before the budget can see them. Jinja has only `slice`, which lays out columns.
    for filter in ["chain", "lines", "slice", "split", "zip"] {
        environment.remove_filter(filter);
    }
    environment.remove_global("debug");

    environment.set_unknown_method_callback(methods::call);
    environment.add_filter("tojson", tojson);
    environment.add_filter("trim", filters::trim);
    environment.add_filter("indent", filters::indent);
    environment.add_filter("int", filters::int);
    environment.add_filter("float", filters::float);
    environment.add_filter("format", filters::format);
    environment.add_filter(PERCENT, filters::percent);
    // In Python none cannot be iterated over, and whatever has a length and items is a sequence.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    for (name, token) in special_tokens {
        environment.add_global(name.clone(), token);
    }
    environment
}

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(message)))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let config = Config::new().custom(PosixCustom::new()).lenient(true);
    let now = BrokenDownTime::from(&jiff::Zoned::now());
    now.to_string_with_config(&config, format).map_err(|error| invalid(error.to_string()))
}

/// Takes the fuel for `bytes` before they are allocated.
pub fn pay_for(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel(bytes as u64 / 64)
}

pub fn invalid(problem: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.into())
}

pub fn failure(error: Error) -> crate::Error {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    if let Some(Raised(message)) = causes.find_map(|cause| cause.downcast_ref()) {
        return crate::Error::Conversation(message.clone());
    }
    let problem = match error.detail() {
        Some(detail) if error.kind() == ErrorKind::InvalidOperation => detail.into(),
        Some(detail) => format!("{}: {detail}", error.kind()),
        None => error.kind().to_string(),
    };
    let place = error.line().map(|line| format!(" (line {line})")).unwrap_or_default();
    crate::Error::Template(problem + &place)
}

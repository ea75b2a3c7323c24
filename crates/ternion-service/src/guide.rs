//! From a request's schema and tools to what the engine masks its tokens with.

use ternion_engine::Guide;
use ternion_text::{Binding, CallRules, ChatTemplate, Constraint, Format, Grammars, Rules, Thinking};

use crate::{Request, Result, ToolChoice};

/// Under a grammar, a weak model may never choose to stop calling.
const MAX_CALLS: usize = 16;

/// A guide, and the keywords of lenient schemas that it does not enforce.
pub struct Compiled {
    pub guide: Box<dyn Guide>,
    pub unenforced: Vec<String>,
}

/// What a request's answer is held to, unless it is free. `template` is given if the request has tools.
pub fn compile<'a>(
    request: &Request,
    thinking: Thinking,
    template: Option<&ChatTemplate>,
    grammars: impl FnOnce() -> Result<&'a Grammars>,
) -> Result<Option<Compiled>> {
    let Some(rules) = rules(request, thinking, template) else { return Ok(None) };
    Ok(Some(Compiled { guide: of(grammars()?.compile(&rules)?), unenforced: Vec::new() }))
}

fn rules<'a>(request: &'a Request, thinking: Thinking, template: Option<&ChatTemplate>) -> Option<Rules<'a>> {
    let (is_forced, only) = match &request.tool_choice {
        ToolChoice::Auto => (false, None),
        ToolChoice::Required => (true, None),
        ToolChoice::Named(name) => (true, Some(name)),
    };
    let calls = template.map(|template| CallRules {
        tools: request.tools().iter().filter(|tool| only.is_none_or(|name| tool.name == *name)).collect(),
        form: template.form(),
        is_forced,
        most: if request.parallel_calls && only.is_none() && template.knows_parallel_calls() { MAX_CALLS } else { 1 },
    });
    (binding(request) != Binding::Free).then_some(Rules {
        thinking,
        schema: request.format.as_ref().and_then(Format::schema),
        calls,
    })
}

pub fn binding(request: &Request) -> Binding {
    if request.format.is_some() {
        return Binding::CallsOrJson;
    }
    let is_bound = request.tool_choice != ToolChoice::Auto || request.tools().iter().any(|tool| tool.is_strict);
    if is_bound { Binding::Calls } else { Binding::Free }
}

fn of(constraint: Constraint) -> Box<dyn Guide> {
    Box::new(Grammar(constraint))
}

#[derive(Debug)]
struct Grammar(Constraint);

impl Guide for Grammar {
    fn allow(&mut self, mask: &mut [u32]) -> Result<bool, String> {
        self.0.allow(mask).map(|()| true)
    }

    fn advance(&mut self, token: u32) -> Result<(), String> {
        self.0.advance(token)
    }

    fn fork(&self) -> Box<dyn Guide> {
        of(self.0.clone())
    }
}

//! From a request's schema and tools to what the engine masks its tokens with.

use ternion_engine::Guide;
use ternion_text::{Binding, CallRules, ChatTemplate, Constraint, Rules, Thinking};

use crate::{Request, ToolChoice};

/// Under a grammar, a weak model may never choose to stop calling.
const MAX_CALLS: usize = 16;

/// What the answer must be, unless it is free. `template` is given if the request has tools.
pub fn rules<'a>(request: &'a Request, thinking: Thinking, template: Option<&ChatTemplate>) -> Option<Rules<'a>> {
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
    (binding(request) != Binding::Free).then_some(Rules { thinking, schema: request.schema.as_ref(), calls })
}

pub fn binding(request: &Request) -> Binding {
    if request.schema.is_some() {
        return Binding::CallsOrJson;
    }
    let is_bound = request.tool_choice != ToolChoice::Auto || request.tools().iter().any(|tool| tool.is_strict);
    if is_bound { Binding::Calls } else { Binding::Free }
}

pub fn of(constraint: Constraint) -> Box<dyn Guide> {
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

//! From a request's format, tools and thinking budget to what the engine masks its tokens with.

use ternion_engine::Guide;
use ternion_text::{Binding, CallRules, ChatTemplate, Constraint, Grammars, Rules, Thinking, Tool};

use crate::{Prompt, Request, Result, ToolChoice};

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
    let is_bound = binding(request) != Binding::Free;
    // Only the start of a chat's answer can be thinking.
    let may_think = matches!(&request.prompt, Prompt::Chat(conversation) if conversation.beginning.is_empty());
    let thinking_budget = request.thinking_budget.filter(|_| may_think);
    if !is_bound && thinking_budget.is_none() {
        return Ok(None);
    }
    let calls = template.filter(|_| is_bound).map(|template| calls(request, template));
    let rules = Rules { thinking, thinking_budget, format: request.format.as_ref(), calls };
    let constraint = grammars()?.compile(&rules)?;
    Ok(Some(Compiled { unenforced: constraint.unenforced().into(), guide: of(constraint) }))
}

fn calls<'a>(request: &'a Request, template: &ChatTemplate) -> CallRules<'a> {
    let (is_forced, only) = match &request.tool_choice {
        ToolChoice::Auto => (false, None),
        ToolChoice::Required => (true, None),
        ToolChoice::Named(name) => (true, Some(name)),
    };
    CallRules {
        tools: request.tools().iter().filter(|tool| only.is_none_or(|name| tool.name == *name)).collect(),
        form: template.form(),
        is_forced,
        most: if request.parallel_calls && only.is_none() && template.knows_parallel_calls() { MAX_CALLS } else { 1 },
    }
}

pub fn binding(request: &Request) -> Binding {
    if request.format.is_some() {
        return Binding::CallsOrJson;
    }
    let binds = |tool: &Tool| tool.is_strict || tool.custom.as_ref().is_some_and(|input| input.format.is_some());
    let is_bound = request.tool_choice != ToolChoice::Auto || request.tools().iter().any(binds);
    if is_bound { Binding::Calls } else { Binding::Free }
}

fn of(constraint: Constraint) -> Box<dyn Guide> {
    Box::new(Grammar(constraint))
}

#[derive(Debug)]
struct Grammar(Constraint);

impl Guide for Grammar {
    fn allow(&mut self, mask: &mut [u32]) -> Result<bool, String> {
        self.0.allow(mask)
    }

    fn advance(&mut self, token: u32) -> Result<(), String> {
        self.0.advance(token)
    }

    fn fork(&self) -> Box<dyn Guide> {
        of(self.0.clone())
    }
}

//! Reads the body of a request for text.

use ternion_engine::Logprobs;
use ternion_service::{Prompt, Request};

use super::{Route, prompts};
use crate::error::Names;
use crate::read::{Field, Fields, formats, settings, unsupported};
use crate::{Api, ApiError, Result};

/// The most choices in a response, over all of its prompts.
const MAX_CHOICES: u32 = 128;
/// In a response that is not streamed. Each takes some 80 bytes.
const MAX_LOGPROBS: usize = 2_000_000;
/// OpenAI's, for `/v1/completions`. A base model might otherwise go on to the end of its context.
const DEFAULT_COMPLETION_TOKENS: usize = 16;

/// What a client asked for.
pub struct CompletionRequest {
    /// One for each prompt.
    pub requests: Vec<Request>,
    pub names: Names,
    /// The answers to each prompt.
    pub choices: usize,
    pub stream: bool,
    pub include_usage: bool,
    pub hides_reasoning: bool,
    pub echo: bool,
    /// Only the echo is wanted. The engine generates a token all the same.
    pub echo_only: bool,
}

impl CompletionRequest {
    pub fn read(route: Route, mut body: Fields, api: &Api) -> Result<Self> {
        let (defaults, vocabulary) = (&api.defaults, api.service.shape().vocabulary);
        let mut names = route.names();
        names.schema = formats::field_of(&body).unwrap_or(names.schema);
        let (mut first, other_prompts, echo) = match route {
            Route::Chat => (chat(&mut body, api)?, Vec::new(), false),
            Route::Completion => {
                let mut prompts = prompts::prompts(body.require("prompt")?, vocabulary)?;
                (completion(prompts.remove(0), &mut body)?, prompts, body.flag("echo")?)
            }
        };
        let choices = choices(&mut body, 1 + other_prompts.len())?;
        let max_tokens = settings::max_tokens(&mut body, u32::from(!echo))?;
        first.max_tokens = max_tokens.map(|tokens| tokens.max(1));
        first.score_prompt = echo && first.logprobs.is_some();
        let hides_reasoning = body.get("include_reasoning", Field::boolean)? == Some(false);
        let mut first = settings::common(first, &mut body)?;
        let usual_limit = (route == Route::Completion).then_some(DEFAULT_COMPLETION_TOKENS.max(first.min_tokens));
        first.max_tokens = defaults.max_tokens(&first).or(usual_limit);
        first.sampling = first.sampling.or(&defaults.sampling);
        if first.format.is_some() && !other_prompts.is_empty() {
            return Err(ApiError::field(names.schema, "a format needs a single prompt"));
        }
        if first.suffix.is_some() && (echo || !other_prompts.is_empty()) {
            return Err(ApiError::field("suffix", "this needs a single prompt, and no `echo`"));
        }
        // Each prompt gets a copy of the settings, so they are held to their limits first.
        let names = names.of(&first);
        first.check().map_err(|error| ApiError::of_service(error, names))?;
        let prompts =
            [std::mem::replace(&mut first.prompt, Prompt::Tokens(Vec::new()))].into_iter().chain(other_prompts);
        Ok(Self {
            names,
            requests: prompts.map(|prompt| Request { prompt, ..first.clone() }).collect(),
            choices,
            stream: body.flag("stream")?,
            include_usage: body.get("stream_options", |it| it.object()?.flag("include_usage"))?.unwrap_or(false),
            hides_reasoning,
            echo,
            echo_only: max_tokens == Some(0),
        })
    }

    /// Refuses a response that could be too large to hold at once.
    pub fn check_size(&self, prompt_tokens: impl Iterator<Item = usize>, context: usize) -> Result<()> {
        let Request { max_tokens, logprobs: Some(top), .. } = self.requests[0] else { return Ok(()) };
        let tokens = |prompt: usize| {
            let output = (context - prompt).min(max_tokens.unwrap_or(usize::MAX));
            if self.echo { prompt + output } else { output }
        };
        let most = prompt_tokens.map(tokens).sum::<usize>() * (top + 1);
        if self.stream || most <= MAX_LOGPROBS {
            return Ok(());
        }
        let remedy = "stream it, or ask for fewer tokens, choices or alternatives";
        Err(ApiError::field(
            "logprobs",
            format!("the response could have {most}, and the limit is {MAX_LOGPROBS}; {remedy}"),
        ))
    }
}

fn chat(body: &mut Fields, api: &Api) -> Result<Request> {
    let wants_logprobs = body.flag("logprobs")?;
    let top = body.get("top_logprobs", alternatives)?.unwrap_or(0);
    if top > 0 && !wants_logprobs {
        return Err(ApiError::field("top_logprobs", "this needs `logprobs` to be true"));
    }
    Ok(Request { logprobs: wants_logprobs.then_some(top), ..prompts::chat(body, api)? })
}

fn completion(prompt: Prompt, body: &mut Fields) -> Result<Request> {
    unsupported::refuse_any(body, unsupported::IN_COMPLETION)?;
    Ok(Request {
        logprobs: body.take("logprobs").filter(|field| field.value != false).map(alternatives).transpose()?,
        suffix: body.get("suffix", Field::string)?.filter(|suffix| !suffix.is_empty()),
        ..Request::new(prompt)
    })
}

fn alternatives(field: Field) -> Result<usize> {
    field.count(0..=Logprobs::MAX_TOP as u32)
}

fn choices(body: &mut Fields, prompts: usize) -> Result<usize> {
    let choices = body.get_any(&["n", "n_cmpl"], |field| field.count(1..=MAX_CHOICES))?.unwrap_or(1);
    if let Some(best_of) = body.take("best_of").filter(|field| field.value != choices) {
        return Err(unsupported::refusal(&best_of, "this is only supported if it equals `n`"));
    }
    if prompts * choices > MAX_CHOICES as usize {
        let problem =
            format!("{prompts} prompts times an `n` of {choices} are over the limit of {MAX_CHOICES} choices");
        return Err(ApiError::field("prompt", problem));
    }
    Ok(choices)
}

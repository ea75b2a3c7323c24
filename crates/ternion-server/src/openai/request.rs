//! Reads the body of a request for text.

use ternion_engine::Logprobs;
use ternion_service::{Prompt, Request};

use super::{Route, prompts};
use crate::error::Names;
use crate::read::{Field, Fields, settings, unsupported};
use crate::{ApiError, Defaults, Result};

/// The most choices in a response, over all of its prompts.
const MAX_CHOICES: u32 = 128;
/// In a response that is not streamed. Each takes some 80 bytes.
const MAX_LOGPROBS: usize = 2_000_000;
/// OpenAI's, for `/v1/completions`. A base model might otherwise go on to the end of its context.
const DEFAULT_COMPLETION_TOKENS: usize = 16;

/// What a client asked for.
pub struct Order {
    /// One for each prompt.
    pub requests: Vec<Request>,
    pub names: Names,
    /// The answers to each prompt.
    pub choices: usize,
    pub stream: bool,
    pub include_usage: bool,
    pub echo: bool,
    /// Only the echo is wanted. The engine generates a token all the same.
    pub echo_only: bool,
}

impl Order {
    pub fn read(route: Route, mut body: Fields, defaults: &Defaults, vocabulary: usize) -> Result<Self> {
        unsupported::refuse_any(&mut body, unsupported::IN_REQUEST)?;
        let top = |field: Field| field.count(0..=Logprobs::MAX_TOP as u32);
        let (prompts, echo, logprobs, default_tokens) = match route {
            Route::Chat => {
                unsupported::refuse_any(&mut body, unsupported::IN_CHAT)?;
                let (wanted, top) = (body.flag("logprobs")?, body.get("top_logprobs", top)?.unwrap_or(0));
                if top > 0 && !wanted {
                    return Err(ApiError::field("top_logprobs", "this needs `logprobs` to be true"));
                }
                (vec![prompts::chat(&mut body)?], false, wanted.then_some(top), None)
            }
            Route::Completion => {
                unsupported::refuse_any(&mut body, unsupported::IN_COMPLETION)?;
                let prompts = prompts::prompts(body.require("prompt")?, vocabulary)?;
                let logprobs = body.take("logprobs").filter(|field| field.value != false).map(top).transpose()?;
                (
                    prompts.into_iter().map(Request::new).collect(),
                    body.flag("echo")?,
                    logprobs,
                    Some(DEFAULT_COMPLETION_TOKENS),
                )
            }
        };
        let choices = choices(&mut body, prompts.len())?;
        let length = |field: Field| field.count(u32::from(!echo)..=u32::MAX);
        let max_tokens = body.get("max_completion_tokens", length)?.or(body.get("max_tokens", length)?);
        let max_tokens = max_tokens.or(defaults.max_tokens).or(default_tokens);
        let sampling = settings::sampling(&mut body)?.or(&defaults.sampling);
        let stop = body.get("stop", settings::stops)?.unwrap_or_default();
        let format = body.get("response_format", settings::format)?.flatten();
        if format.is_some() && prompts.len() > 1 {
            return Err(ApiError::field("response_format", "a format needs a single prompt"));
        }
        let stop_tokens = body.get("stop_token_ids", |field| stop_tokens(field, vocabulary))?.unwrap_or_default();
        let ignore_eos = body.flag("ignore_eos")?;
        let request = |prompted| Request {
            max_tokens: max_tokens.map(|tokens| tokens.max(1)),
            sampling: sampling.clone(),
            stop: stop.clone(),
            stop_tokens: stop_tokens.clone(),
            ignore_eos,
            logprobs,
            score_prompt: echo && logprobs.is_some(),
            format: format.clone(),
            ..prompted
        };
        // Each prompt gets a copy of the settings, so they are held to their limits first.
        let trial = request(Request::new(Prompt::Tokens(Vec::new())));
        trial.check()?;
        Ok(Self {
            names: route.names().of(&trial),
            requests: prompts.into_iter().map(request).collect(),
            choices,
            stream: body.flag("stream")?,
            include_usage: body.get("stream_options", |it| it.object()?.flag("include_usage"))?.unwrap_or(false),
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

fn choices(body: &mut Fields, prompts: usize) -> Result<usize> {
    let choices = body.get("n", |field| field.count(1..=MAX_CHOICES))?.unwrap_or(1);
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

fn stop_tokens(list: Field, vocabulary: usize) -> Result<Vec<u32>> {
    const MOST: usize = 1024;
    if list.value.get(MOST).is_some() {
        return Err(list.refuse(format!("the limit is {MOST} tokens")));
    }
    list.tokens(vocabulary)
}

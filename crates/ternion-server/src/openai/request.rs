//! Reads the body of a request for text.

use ternion_engine::Logprobs;
use ternion_service::{Request, Sampling};

use super::{Defaults, Route, prompts, unsupported};
use crate::fields::{Field, Fields};
use crate::{ApiError, Result};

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
    /// For each of those.
    pub choices: usize,
    pub stream: bool,
    pub include_usage: bool,
    pub echo: bool,
    /// Only the echo is wanted. The engine generates a token all the same.
    pub echo_only: bool,
}

impl Order {
    pub fn read(route: Route, mut body: Fields, defaults: &Defaults, vocabulary: usize) -> Result<Self> {
        if body.peek("tool_choice") == "none" {
            body.take("tools");
        }
        unsupported::refuse_any(&mut body, unsupported::IN_REQUEST)?;
        let top = |field: Field| field.count(0..=Logprobs::MAX_TOP as u32);
        let (prompts, echo, logprobs, default_tokens) = match route {
            Route::Chat => {
                unsupported::refuse_any(&mut body, unsupported::IN_CHAT)?;
                let (wanted, top) = (body.flag("logprobs")?, body.get("top_logprobs", top)?.unwrap_or(0));
                if top > 0 && !wanted {
                    return Err(ApiError::field("top_logprobs", "this needs `logprobs` to be true"));
                }
                (vec![prompts::conversation(body.require("messages")?)?], false, wanted.then_some(top), None)
            }
            Route::Completion => {
                unsupported::refuse_any(&mut body, unsupported::IN_COMPLETION)?;
                let prompts = prompts::prompts(body.require("prompt")?, vocabulary)?;
                let logprobs = body.take("logprobs").filter(|field| field.value != false).map(top).transpose()?;
                (prompts, body.flag("echo")?, logprobs, Some(DEFAULT_COMPLETION_TOKENS))
            }
        };
        let choices = choices(&mut body, prompts.len())?;
        let length = |field: Field| field.count(u32::from(!echo)..=u32::MAX);
        let max_tokens = body.get("max_completion_tokens", length)?.or(body.get("max_tokens", length)?);
        let max_tokens = max_tokens.or(defaults.max_tokens).or(default_tokens);
        let sampling = sampling(&mut body)?.or(&defaults.sampling);
        let stop =
            |field: Field| if field.value.is_array() { field.list(Field::string) } else { Ok(vec![field.string()?]) };
        // A form whose field was left blank sends an empty string.
        let stop: Vec<_> = body.get("stop", stop)?.into_iter().flatten().filter(|stop| !stop.is_empty()).collect();
        let stop_tokens = body.get("stop_token_ids", |field| stop_tokens(field, vocabulary))?.unwrap_or_default();
        let ignore_eos = body.flag("ignore_eos")?;
        let request = |prompt| Request {
            prompt,
            max_tokens: max_tokens.map(|tokens| tokens.max(1)),
            sampling: sampling.clone(),
            stop: stop.clone(),
            stop_tokens: stop_tokens.clone(),
            ignore_eos,
            logprobs,
            score_prompt: echo && logprobs.is_some(),
        };
        // Each prompt gets a copy of the settings, so they are held to their limits first.
        request(ternion_service::Prompt::Tokens(Vec::new())).check()?;
        Ok(Self {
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

/// The service holds these to their ranges. Only the temperature has a narrower one in this protocol.
fn sampling(body: &mut Fields) -> Result<Sampling> {
    let temperature = |field: Field| match field.value.as_f64() {
        Some(0.0..=2.0) => field.number(),
        Some(_) | None => Err(field.expected("a number from 0 to 2")),
    };
    // vLLM's clients switch top-k off with -1, and OpenAI's seeds are signed.
    let top_k = |field: Field| Ok(field.integer(-1..=u32::MAX.into())?.max(0) as u32);
    let seed = |field: Field| Ok(field.integer(i64::MIN.into()..=u64::MAX.into())? as u64);
    Ok(Sampling {
        temperature: body.get("temperature", temperature)?,
        top_k: body.get("top_k", top_k)?,
        top_p: body.get("top_p", Field::number)?,
        min_p: body.get("min_p", Field::number)?,
        seed: body.get("seed", seed)?,
        repetition_penalty: body.get("repetition_penalty", Field::number)?,
        frequency_penalty: body.get("frequency_penalty", Field::number)?,
        presence_penalty: body.get("presence_penalty", Field::number)?,
        logit_bias: body.get("logit_bias", |field| field.object()?.into_entries().map(bias).collect())?,
    })
}

fn bias((token, bias): (String, Field)) -> Result<(u32, f32)> {
    Ok((token.parse().map_err(|_| bias.refuse("each key must be a token id"))?, bias.number()?))
}

//! From a request to the engine's tokens and settings.

use ternion_checkpoint::{GenerationDefaults, TextFiles, TokenizerSource};
use ternion_engine::Engine;
use ternion_text::{ChatTemplate, STAND_IN_TEMPLATE, StopStrings, TextStream, Tokenizer};

use crate::{Error, Prompt, Request, Result, Transcript};

/// A prompt with more bytes than this for each token of the context is refused without being tokenized.
const MAX_BYTES_PER_TOKEN: usize = 64;
/// Unless it has no more than this, which is soon tokenized, so that the refusal can give its tokens.
const ALWAYS_TOKENIZED_BYTES: usize = 1 << 20;

/// A model's tokenizer, chat template and default settings.
pub struct Prompter {
    tokenizer: Tokenizer,
    /// A template that cannot be read or compiled only fails the requests that need it.
    template: Option<ternion_text::Result<ChatTemplate>>,
    header_tokens: usize,
    defaults: GenerationDefaults,
}

impl Prompter {
    /// A checkpoint's.
    pub fn open(text: &TextFiles, mut defaults: GenerationDefaults) -> Result<Self> {
        let tokenizer = match &text.tokenizer {
            TokenizerSource::File(path) => Tokenizer::open(path)?,
            TokenizerSource::Json(json) => Tokenizer::from_json(json)?,
        };
        defaults.stop_tokens.extend(text.special_tokens.get("eos_token").and_then(|token| tokenizer.token_id(token)));
        let compile = |source: String| ChatTemplate::new(&source, &text.special_tokens);
        let template = text.chat_template.clone().map(|it| it.map_err(ternion_text::Error::Template).and_then(compile));
        Ok(Self::new(tokenizer, template, defaults))
    }

    /// One for random weights. See [`Tokenizer::stand_in`].
    pub fn stand_in(vocabulary: usize, template: Option<&str>) -> Result<Self> {
        let template = ChatTemplate::new(template.unwrap_or(STAND_IN_TEMPLATE), &Default::default());
        Ok(Self::new(Tokenizer::stand_in(vocabulary)?, Some(template), GenerationDefaults::NEUTRAL))
    }

    fn new(
        tokenizer: Tokenizer,
        template: Option<ternion_text::Result<ChatTemplate>>,
        defaults: GenerationDefaults,
    ) -> Self {
        // It is only a hint to the prefix cache, so a template that refuses the trial conversation may go without.
        let header_tokens = template.iter().flatten().find_map(|it| it.header_tokens(&tokenizer).ok()).unwrap_or(0);
        Self { tokenizer, template, header_tokens, defaults }
    }

    /// The tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Base models have none.
    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// The tokens of `prompt`. One that is far too long for `context` is refused quickly.
    pub fn encode(&self, prompt: &Prompt, context: usize) -> Result<Vec<u32>> {
        match prompt {
            Prompt::Tokens(tokens) => Ok(tokens.clone()),
            Prompt::Text(text) => {
                check_bytes(text.len(), context)?;
                Ok(self.tokenizer.encode_prompt(text)?)
            }
            Prompt::Chat(messages) => {
                if messages.is_empty() {
                    return Err(Error::request("messages", "a conversation needs at least one message"));
                }
                // A message takes a token even if it is empty.
                check_bytes(messages.iter().map(|it| it.content.len().max(MAX_BYTES_PER_TOKEN)).sum(), context)?;
                let missing = || Error::request("messages", "this model has no chat template; it only continues text");
                let template = self.template.as_ref().ok_or_else(missing)?.as_ref().map_err(Clone::clone)?;
                Ok(template.encode(&self.tokenizer, messages)?)
            }
        }
    }

    /// The engine's work for each of `choices` answers to `request`, and what turns its events into text.
    pub fn prepare(
        &self,
        request: &Request,
        choices: usize,
        shape: Shape,
    ) -> Result<Vec<(ternion_engine::Request, Transcript)>> {
        request.check()?;
        let is_chat = matches!(request.prompt, Prompt::Chat(_));
        let usual_stops = if request.ignore_eos { &[] } else { &self.defaults.stop_tokens[..] };
        let work = ternion_engine::Request {
            prompt: self.encode(&request.prompt, shape.context)?,
            unsettled: if is_chat { self.header_tokens } else { 0 },
            max_tokens: request.max_tokens.unwrap_or(usize::MAX),
            sampling: Default::default(),
            penalties: request.sampling.penalties(&self.defaults),
            stop_tokens: [usual_stops, &request.stop_tokens].concat(),
            logprobs: request.logprobs,
            score_prompt: request.score_prompt,
        };
        work.check(shape.context, shape.vocabulary)?;
        // An answer starts afresh, but a continuation's first token may need the space or the bytes before it.
        let stream = TextStream::new(if is_chat { &[] } else { &work.prompt });
        let transcript = Transcript::new(stream, StopStrings::new(request.stop.clone()));
        let choice =
            |index| ternion_engine::Request { sampling: request.sampling.row(&self.defaults, index), ..work.clone() };
        Ok((0..choices).map(|index| (choice(index), transcript.clone())).collect())
    }
}

/// What an engine takes.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The longest sequence, prompt and output together.
    pub context: usize,
    /// The number of token ids.
    pub vocabulary: usize,
}

impl Shape {
    /// That of `engine`.
    pub fn of(engine: &Engine) -> Self {
        Self { context: engine.context(), vocabulary: engine.vocabulary() }
    }
}

fn check_bytes(bytes: usize, context: usize) -> Result<()> {
    if bytes <= context.saturating_mul(MAX_BYTES_PER_TOKEN).max(ALWAYS_TOKENIZED_BYTES) {
        return Ok(());
    }
    Err(Error::Oversized { bytes, context })
}

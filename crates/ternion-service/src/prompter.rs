//! From a request to the engine's tokens and settings.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use ternion_engine::Engine;
use ternion_formats::{GenerationDefaults, TextFiles, TokenizerSource};
use ternion_image::Image;
use ternion_text::{
    AnswerReader, Binding, ChatTemplate, Conversation, Form, Grammars, Message, STAND_IN_TEMPLATE, StopStrings,
    TextStream, Thinking, Tokenizer,
};

use crate::{Error, Prompt, Request, Result, Transcript, Vision, guide};

/// A prompt with more bytes than this for each token of the context is refused without being tokenized.
const MAX_BYTES_PER_TOKEN: usize = 64;
/// Unless it has no more than this, which is soon tokenized, so that the refusal can give its tokens.
const ALWAYS_TOKENIZED_BYTES: usize = 1 << 20;

/// A model's tokenizer, chat template and default settings.
pub struct Prompter {
    tokenizer: Tokenizer,
    /// A template that cannot be read or compiled only fails the requests that need it.
    template: Option<ternion_text::Result<ChatTemplate>>,
    tool_template: Option<ternion_text::Result<ChatTemplate>>,
    template_source: Option<String>,
    special_tokens: BTreeMap<String, String>,
    header_tokens: usize,
    /// That of a request without tools. With tools, trying the template may tell more.
    form: Form,
    defaults: GenerationDefaults,
    /// The names of the adapters that requests may choose, in the order of their numbers.
    adapters: Vec<String>,
    /// Made for the first request that has a grammar.
    grammars: OnceLock<ternion_text::Result<Grammars>>,
    /// Its tower and the token for a cell, or why it takes no images.
    vision: Result<(Vision, u32), String>,
}

/// A prompt's tokens, and what else came of laying it out.
struct LaidOut {
    tokens: Vec<u32>,
    thinking: Thinking,
    images: Vec<Image>,
    /// Where each run of their cells starts.
    starts: Vec<usize>,
}

impl LaidOut {
    fn raw(tokens: Vec<u32>) -> Self {
        Self { tokens, thinking: Thinking::Unexpected, images: Vec::new(), starts: Vec::new() }
    }
}

impl Prompter {
    /// A checkpoint's.
    pub fn open(text: &TextFiles, mut defaults: GenerationDefaults) -> Result<Self> {
        let tokenizer = open_tokenizer(text)?;
        defaults.stop_tokens.extend(text.special_tokens.get("eos_token").and_then(|token| tokenizer.token_id(token)));
        if defaults.suppress_tokens.len() > ternion_engine::Penalties::MAX_BIASES {
            let most = ternion_engine::Penalties::MAX_BIASES;
            tracing::warn!("only the first {most} of the tokens in the model's `suppress_tokens` are banned");
        }
        let compile = |source: String| ChatTemplate::new(&source, &text.special_tokens);
        let template = text.chat_template.clone().map(|it| it.map_err(ternion_text::Error::Template).and_then(compile));
        let tool_template = text.tool_template.clone().map(compile);
        Ok(Self {
            template_source: text.chat_template.clone().and_then(Result::ok),
            special_tokens: text.special_tokens.clone(),
            ..Self::new(tokenizer, template, tool_template, defaults)
        })
    }

    /// One for random weights. See [`Tokenizer::stand_in`].
    pub fn stand_in(vocabulary: usize, template: Option<&str>) -> Result<Self> {
        let template = ChatTemplate::new(template.unwrap_or(STAND_IN_TEMPLATE), &Default::default());
        Ok(Self::new(Tokenizer::stand_in(vocabulary)?, Some(template), None, GenerationDefaults::NEUTRAL))
    }

    fn new(
        tokenizer: Tokenizer,
        template: Option<ternion_text::Result<ChatTemplate>>,
        tool_template: Option<ternion_text::Result<ChatTemplate>>,
        mut defaults: GenerationDefaults,
    ) -> Self {
        // It is only a hint to the prefix cache, so a template that refuses the trial conversation may go without.
        let header_tokens = template.iter().flatten().find_map(|it| it.header_tokens(&tokenizer).ok()).unwrap_or(0);
        let form =
            tool_template.iter().chain(&template).flatten().next().map(ChatTemplate::evident_form).unwrap_or_default();
        form.correct_stop_tokens(&tokenizer, &mut defaults.stop_tokens);
        Self {
            tokenizer,
            template,
            tool_template,
            adapters: Vec::new(),
            form,
            template_source: None,
            special_tokens: BTreeMap::new(),
            header_tokens,
            defaults,
            grammars: OnceLock::new(),
            vision: Err("this model reads only text".into()),
        }
    }

    /// Lets conversations have images, for a model of so many token ids. An error says why they may not.
    pub fn set_vision(&mut self, vision: Result<Vision, String>, vocabulary: usize) {
        self.vision = vision.map(|vision| {
            self.template
                .iter_mut()
                .chain(&mut self.tool_template)
                .flatten()
                .for_each(|it| it.see_with(vision.tokens()));
            // Some GGUF files end their vocabulary before that token, whose embedding is never used.
            let cell = self.tokenizer.token_id(vision.cell_token()).filter(|&id| (id as usize) < vocabulary);
            (vision, cell.unwrap_or(0))
        });
    }

    /// Its tower, or why it takes no images.
    pub fn vision(&self) -> Result<&Vision, &str> {
        self.vision.as_ref().map(|(vision, _)| vision).map_err(String::as_str)
    }

    /// The tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The checkpoint's settings for sampling and stopping.
    pub fn defaults(&self) -> &GenerationDefaults {
        &self.defaults
    }

    /// Base models have none.
    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// The default chat template, as the checkpoint or the user gave it.
    pub fn template_source(&self) -> Option<&str> {
        self.template_source.as_deref()
    }

    /// The spellings of `bos_token`, `eos_token` and the like.
    pub fn special_tokens(&self) -> &BTreeMap<String, String> {
        &self.special_tokens
    }

    /// The tokens of `prompt`. One that is far too long for `context` is refused quickly.
    pub fn encode(&self, prompt: &Prompt, context: usize) -> Result<Vec<u32>> {
        Ok(self.lay_out(prompt, context)?.tokens)
    }

    fn lay_out(&self, prompt: &Prompt, context: usize) -> Result<LaidOut> {
        match prompt {
            Prompt::Tokens(tokens) => Ok(LaidOut::raw(tokens.clone())),
            Prompt::Text(text) => {
                check_bytes(text.len(), context)?;
                Ok(LaidOut::raw(self.tokenizer.encode_prompt(text)?))
            }
            Prompt::Chat(conversation) => {
                let messages = &conversation.messages;
                if messages.is_empty() {
                    return Err(Error::request("messages", "a conversation needs at least one message"));
                }
                // A message takes a token even if it is empty. Its reasoning may be dropped, and so is not counted.
                let texts = messages.iter().map(|it| it.texts().map(str::len).sum::<usize>().max(MAX_BYTES_PER_TOKEN));
                let tools = conversation.tools.iter().map(|tool| tool.description.len());
                let values = conversation.values().map(|value| value.to_string().len());
                check_bytes(texts.chain(tools).chain(values).sum::<usize>() + conversation.beginning.len(), context)?;
                let Some(system) = self.defaults.system.as_ref().filter(|_| messages[0].role != "system") else {
                    return self.lay_out_chat(conversation, context);
                };
                let mut conversation = conversation.clone();
                conversation.messages.insert(0, Message::new("system", system));
                self.lay_out_chat(&conversation, context)
            }
        }
    }

    fn lay_out_chat(&self, conversation: &Conversation, context: usize) -> Result<LaidOut> {
        let template = self.template(!conversation.tools.is_empty())?;
        if conversation.images().next().is_none() {
            let (tokens, thinking) = template.encode(&self.tokenizer, conversation)?;
            return Ok(LaidOut { thinking, ..LaidOut::raw(tokens) });
        }
        let (vision, cell) = self.vision.as_ref().map_err(|why| Error::request("messages", why))?;
        let encoded = template.encode_around_images(&self.tokenizer, conversation, &|image| vision.texts(image))?;
        let (tokens, starts) = vision.fill(&encoded, *cell, context)?;
        Ok(LaidOut { tokens, thinking: encoded.thinking, images: encoded.images, starts })
    }

    /// The prompt for the text between `prompt` and `suffix`, and the tokens that end that text.
    fn lay_out_infill(&self, prompt: &Prompt, suffix: &str, context: usize) -> Result<(Vec<u32>, Vec<u32>)> {
        let Prompt::Text(prefix) = prompt else { return Err(Error::request("suffix", "the prompt must be a text")) };
        let missing = || Error::request("suffix", "this model has no tokens for filling in the middle");
        let infill = self.tokenizer.infill().ok_or_else(missing)?;
        check_bytes(prefix.len() + suffix.len(), context)?;
        Ok((infill.encode(prefix, suffix)?, infill.stop_tokens()))
    }

    /// The same, for a model whose requests may choose among adapters of these names.
    #[must_use]
    pub fn with_adapters(self, adapters: Vec<String>) -> Self {
        Self { adapters, ..self }
    }

    fn adapter_number(&self, name: &str) -> Result<usize> {
        let unknown = || format!("the model has no adapter `{name:.200}`; it has {:?}", self.adapters);
        Ok(1 + self.adapters.iter().position(|own| own == name).ok_or_else(|| Error::request("adapter", unknown()))?)
    }

    fn template(&self, for_tools: bool) -> Result<&ChatTemplate> {
        let missing = || Error::request("messages", "this model has no chat template; it only continues text");
        let template = self.tool_template.as_ref().filter(|_| for_tools).or(self.template.as_ref());
        Ok(template.ok_or_else(missing)?.as_ref().map_err(Clone::clone)?)
    }

    /// The engine's work for each of `choices` answers to `request`, and what turns its events into text.
    pub fn prepare(
        &self,
        request: &Request,
        choices: usize,
        shape: EngineLimits,
    ) -> Result<Vec<(ternion_engine::Request, Transcript)>> {
        request.check()?;
        let mut usual_stops = self.defaults.stop_tokens.clone();
        let LaidOut { tokens: prompt, thinking, images, starts } = match &request.suffix {
            None => self.lay_out(&request.prompt, shape.context)?,
            Some(suffix) => {
                let (prompt, stops) = self.lay_out_infill(&request.prompt, suffix, shape.context)?;
                usual_stops.extend(stops.into_iter().filter(|&token| (token as usize) < shape.vocabulary));
                LaidOut::raw(prompt)
            }
        };
        if let Some(token) = request.stop_tokens.iter().find(|&&token| token as usize >= shape.vocabulary) {
            let problem = format!("there is no token {token}: the model's last is {}", shape.vocabulary - 1);
            return Err(Error::request("stop_token_ids", problem));
        }
        let template = (!request.tools().is_empty()).then(|| self.template(true)).transpose()?;
        // Nothing but a stop token can follow a finished grammar.
        if request.ignore_eos && guide::binding(request) == Binding::Free {
            usual_stops.clear();
        }
        let mut work = ternion_engine::Request {
            prompt,
            unsettled: if matches!(request.prompt, Prompt::Chat(_)) { self.header_tokens } else { 0 },
            max_tokens: request.max_tokens.unwrap_or(usize::MAX),
            penalties: request.sampling.penalties(&self.defaults),
            stop_tokens: [&usual_stops[..], &request.stop_tokens].concat(),
            min_tokens: request.min_tokens,
            cache_salt: request.cache_salt.clone(),
            adapter: request.adapter.as_deref().map_or(Ok(0), |name| self.adapter_number(name))?,
            logprobs: request.logprobs,
            score_prompt: request.score_prompt,
            ..Default::default()
        };
        work.check(shape.context, shape.vocabulary)?;
        if let Some(vision) = self.vision().ok().filter(|_| !images.is_empty()) {
            work.images = vision.runs(&images, &starts, request.cache_salt.as_deref())?;
        }
        let mut transcript = self.transcript(request, &work.prompt, thinking, template);
        if let Some(compiled) = guide::compile(request, thinking, template, || self.grammars(shape))? {
            work.guide = Some(compiled.guide);
            transcript.unenforced = compiled.unenforced.into();
        }
        let choice =
            |index| ternion_engine::Request { sampling: request.sampling.row(&self.defaults, index), ..work.clone() };
        Ok((0..choices).map(|index| (choice(index), transcript.clone())).collect())
    }

    fn grammars(&self, shape: EngineLimits) -> Result<&Grammars> {
        let new = || Grammars::new(&self.tokenizer, self.form, shape.vocabulary, &self.defaults.stop_tokens);
        Ok(self.grammars.get_or_init(new).as_ref().map_err(Clone::clone)?)
    }

    /// `template` is given if the request has tools.
    fn transcript(
        &self,
        request: &Request,
        prompt: &[u32],
        thinking: Thinking,
        template: Option<&ChatTemplate>,
    ) -> Transcript {
        let is_fresh = matches!(&request.prompt, Prompt::Chat(conversation) if conversation.beginning.is_empty());
        let is_chat = matches!(request.prompt, Prompt::Chat(_));
        let is_structured = template.is_some() || request.format.is_some();
        let hides_thinking = is_chat && self.form.hides_thinking(&self.tokenizer, thinking);
        let reads_thinking = hides_thinking || is_fresh && (request.separates_reasoning || is_structured);
        let markers = if reads_thinking || is_structured {
            self.form.markers(&self.tokenizer, is_structured)
        } else {
            Vec::new()
        };
        // A raw text is continued as the model writes it, whatever its chats look like.
        let form = if is_chat { template.map_or(self.form, ChatTemplate::form) } else { Form::default() };
        Transcript {
            // An answer starts afresh, but a continuation's first token may need the space or the bytes before it.
            stream: TextStream::new(if is_fresh { &[] } else { prompt }).spelling(markers),
            reader: AnswerReader::new(form, thinking, reads_thinking, request.tools(), guide::binding(request)),
            stops: StopStrings::new(
                if request.stop.is_empty() && is_chat { &self.defaults.stops } else { &request.stop }.clone(),
            ),
            has_answered: false,
            tokens_owed: request.min_tokens,
            parallel_calls: request.parallel_calls,
            has_called: false,
            unenforced: Default::default(),
        }
    }
}

/// What an engine takes.
#[derive(Clone, Copy, Debug)]
pub struct EngineLimits {
    /// The longest sequence, prompt and output together.
    pub context: usize,
    /// The number of token ids.
    pub vocabulary: usize,
}

impl EngineLimits {
    /// That of `engine`.
    pub fn of(engine: &Engine) -> Self {
        Self { context: engine.context(), vocabulary: engine.vocabulary() }
    }
}

pub(crate) fn open_tokenizer(text: &TextFiles) -> Result<Tokenizer> {
    Ok(match &text.tokenizer {
        TokenizerSource::File(path) => Tokenizer::open(path)?,
        TokenizerSource::Json(json) => Tokenizer::from_json(json)?,
    })
}

/// The most bytes whose tokens are counted.
pub(crate) fn most_bytes(context: usize) -> usize {
    context.saturating_mul(MAX_BYTES_PER_TOKEN).max(ALWAYS_TOKENIZED_BYTES)
}

fn check_bytes(bytes: usize, context: usize) -> Result<()> {
    if bytes <= most_bytes(context) {
        return Ok(());
    }
    Err(Error::Oversized { bytes, context })
}

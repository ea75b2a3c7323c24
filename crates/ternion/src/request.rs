//! What to generate, and how to choose its tokens.

use ternion_service::{Prompt, Prompter, Sampling};
use ternion_text::Format;

use crate::tool::parse_schema;
use crate::{Error, Image, Message, Result, Tool, ToolChoice};

/// A prompt and its settings. A setting that is left out comes from the checkpoint. If that is greedy, setting
/// top-k, top-p or min-p samples at a temperature of 1.
///
/// The logit bias is applied first, then the repetition penalty, and then the frequency and presence penalties. They
/// also steer greedy decoding.
///
/// ```
/// use ternion::{Model, Request};
///
/// # std::env::set_current_dir("../..")?;
/// let mut model = Model::load("models/story-bitnet")?;
/// let request = Request::chat("Tell me a story about a brave fox.").temperature(0.0).max_tokens(20).stop(" time");
/// let text: String = model.generate(&request)?.collect::<Result<_, _>>()?;
/// assert_eq!(text, "Once upon a");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    pub(crate) inner: ternion_service::Request,
    system: Option<String>,
    images: Vec<Image>,
    tools: Vec<Tool>,
    thinking: Option<bool>,
}

impl Request {
    /// A user's message, to be answered through the model's chat template.
    pub fn chat(message: impl Into<String>) -> Self {
        Self::conversation([Message::user(message)])
    }

    /// The messages so far, to be answered through the model's chat template.
    pub fn conversation(messages: impl IntoIterator<Item = Message>) -> Self {
        Self::new(Prompt::Chat(messages.into_iter().map(|message| message.0).collect::<Vec<_>>().into()))
    }

    /// Text to be continued, with no chat template.
    pub fn raw(text: impl Into<String>) -> Self {
        Self::new(Prompt::Text(text.into()))
    }

    /// The text between `prefix` and `suffix`, from a model that has tokens for filling in the middle.
    pub fn infill(prefix: impl Into<String>, suffix: impl Into<String>) -> Self {
        let mut request = Self::raw(prefix);
        request.inner.suffix = Some(suffix.into());
        request
    }

    fn new(prompt: Prompt) -> Self {
        Self {
            inner: ternion_service::Request::new(prompt),
            system: None,
            images: Vec::new(),
            tools: Vec::new(),
            thinking: None,
        }
    }

    /// A system message before the others.
    pub fn system(self, message: impl Into<String>) -> Self {
        Self { system: Some(message.into()), ..self }
    }

    /// Adds an image before the text of the last message. [`Message::with_image`] puts one anywhere else.
    pub fn image(mut self, image: Image) -> Self {
        self.images.push(image);
        self
    }

    /// The most tokens to generate, at least one. By default it goes on to a stop token or the context's end.
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.inner.max_tokens = Some(tokens);
        self
    }

    /// Keeps the model from stopping before it has generated this many tokens.
    pub fn min_tokens(mut self, tokens: usize) -> Self {
        self.inner.min_tokens = tokens;
        self
    }

    /// Takes the adapter that [`crate::ModelBuilder::named_adapter`] gave this name.
    pub fn adapter(mut self, name: &str) -> Self {
        self.inner.adapter = Some(name.into());
        self
    }

    /// Shares a [`crate::SharedModel`]'s prefix cache only with the requests that have the same salt.
    pub fn cache_salt(mut self, salt: &str) -> Self {
        self.inner.cache_salt = Some(salt.into());
        self
    }

    /// Adds a string that ends the text, and is left out of it. There may be 64, of up to 256 bytes each.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.inner.stop.push(text.into());
        self
    }

    /// Adds a tool that the model may call. The calls are then kept out of the text, and so is the thinking.
    pub fn tool(mut self, tool: Tool) -> Self {
        self.tools.push(tool);
        self
    }

    /// Whether the model must call a tool. By default it decides.
    pub fn tool_choice(mut self, choice: ToolChoice) -> Self {
        self.inner.tool_choice = choice.into_internal();
        self
    }

    /// Whether an answer may have several calls, as it may by default.
    pub fn parallel_tool_calls(mut self, allowed: bool) -> Self {
        self.inner.parallel_calls = allowed;
        self
    }

    /// Holds the text to a JSON Schema, which is given as JSON. Any thinking is kept out of the text.
    ///
    /// ```
    /// # std::env::set_current_dir("../..")?;
    /// let request = ternion::Request::chat("Name an animal.").json_schema(r#"{"enum": ["fox", "owl"]}"#)?;
    /// let answer: String = ternion::Model::load("models/story-bitnet")?.generate(&request)?.collect::<Result<_, _>>()?;
    /// assert!([r#""fox""#, r#""owl""#].contains(&answer.trim()));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn json_schema(mut self, schema: &str) -> Result<Self> {
        self.inner.format = Some(Format::Json { schema: parse_schema(schema)?, is_strict: true });
        Ok(self)
    }

    /// Holds the whole text to a regular expression. Any thinking is kept out of the text.
    ///
    /// ```
    /// # std::env::set_current_dir("../..")?;
    /// let request = ternion::Request::chat("How old is the fox?").regex("[0-9]{1,2} years");
    /// let answer: String = ternion::Model::load("models/story-bitnet")?.generate(&request)?.collect::<Result<_, _>>()?;
    /// assert!(answer.strip_suffix(" years").is_some_and(|number| number.parse::<u8>().is_ok()));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn regex(mut self, pattern: impl Into<String>) -> Self {
        self.inner.format = Some(Format::Regex(pattern.into()));
        self
    }

    /// Holds the text to be one of `choices`. Any thinking is kept out of the text.
    pub fn choice(mut self, choices: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.inner.format = Some(Format::Choice(choices.into_iter().map(Into::into).collect()));
        self
    }

    /// Holds the text to a grammar in Lark, from its rule `start`. Any thinking is kept out of the text.
    pub fn lark(mut self, grammar: impl Into<String>) -> Self {
        self.inner.format = Some(Format::Lark(grammar.into()));
        self
    }

    /// The most tokens of thinking. When they are spent, the thinking is closed, and the model goes on to its answer.
    pub fn thinking_budget(mut self, tokens: usize) -> Self {
        self.inner.thinking_budget = Some(tokens);
        self
    }

    /// Switches a reasoning model's thinking on or off. By default its template decides.
    pub fn thinking(self, is_on: bool) -> Self {
        Self { thinking: Some(is_on), ..self }
    }

    /// Keeps the thinking out of the text, for the answer's `reasoning` to give. Thinking that a model marks with
    /// control tokens, as gpt-oss and Gemma 4 do, is always kept out.
    pub fn separate_reasoning(mut self) -> Self {
        self.inner.separates_reasoning = true;
        self
    }

    /// Divides the logits. Zero is greedy.
    pub fn temperature(self, temperature: f32) -> Self {
        self.sample(|it| it.temperature = Some(temperature))
    }

    /// Keeps the `k` most probable tokens, and any tied with the last. Zero keeps all.
    pub fn top_k(self, k: u32) -> Self {
        self.sample(|it| it.top_k = Some(k))
    }

    /// Keeps the fewest most probable tokens that make up this share of those that top-k kept. One keeps all.
    pub fn top_p(self, share: f32) -> Self {
        self.sample(|it| it.top_p = Some(share))
    }

    /// Keeps the tokens that have at least this share of the best one's probability. Zero keeps all.
    pub fn min_p(self, share: f32) -> Self {
        self.sample(|it| it.min_p = Some(share))
    }

    /// Makes sampling repeatable. By default each generation draws a new seed.
    pub fn seed(self, seed: u64) -> Self {
        self.sample(|it| it.seed = Some(seed))
    }

    /// Divides the positive logits of the tokens in the prompt or the output, and multiplies the negative ones. It is
    /// from 0.01 to 100, and one changes nothing.
    pub fn repetition_penalty(self, factor: f32) -> Self {
        self.sample(|it| it.repetition_penalty = Some(factor))
    }

    /// Subtracted from a token's logit for each time that the output has it. It is from -2 to 2.
    pub fn frequency_penalty(self, penalty: f32) -> Self {
        self.sample(|it| it.frequency_penalty = Some(penalty))
    }

    /// Subtracted once from the logit of each token that the output has. It is from -2 to 2.
    pub fn presence_penalty(self, penalty: f32) -> Self {
        self.sample(|it| it.presence_penalty = Some(penalty))
    }

    /// Up to 1,024 distinct token ids, and what is added to the logit of each: from -100 to 100, or minus infinity to
    /// ban it.
    pub fn logit_bias(self, biases: impl IntoIterator<Item = (u32, f32)>) -> Self {
        self.sample(|it| it.logit_bias = Some(biases.into_iter().collect()))
    }

    fn sample(mut self, set: impl FnOnce(&mut Sampling)) -> Self {
        set(&mut self.inner.sampling);
        self
    }

    /// The request as the model of `prompter` is to see it.
    pub(crate) fn resolve(&self, prompter: &Prompter) -> Result<ternion_service::Request> {
        let mut request = self.inner.clone();
        let has_images =
            !self.images.is_empty() || matches!(&request.prompt, Prompt::Chat(chat) if chat.images().next().is_some());
        let needs =
            [(self.system.is_some(), "a system message"), (!self.tools.is_empty(), "a tool"), (has_images, "an image")];
        let needs_template = needs.into_iter().find_map(|(is_there, what)| is_there.then_some(what));
        match (&mut request.prompt, needs_template) {
            (Prompt::Chat(conversation), _) if prompter.has_template() => {
                if let Some(last) = conversation.messages.last_mut() {
                    last.begin_with_images(self.images.iter().map(|image| image.0.clone()));
                }
                conversation.messages.splice(..0, self.system.iter().map(|text| Message::system(text).0));
                conversation.tools = self.tools.iter().map(|tool| tool.0.clone()).collect();
                conversation.thinking = self.thinking;
            }
            (_, Some(what)) => {
                let problem = format!("{what} needs a chat template: a raw prompt or a base model has none");
                return Err(Error::invalid(problem));
            }
            (Prompt::Chat(conversation), None) if conversation.messages.len() == 1 => {
                tracing::warn!("this model has no chat template, so it continues the prompt as raw text");
                request.prompt = Prompt::Text(conversation.messages.remove(0).content);
            }
            (Prompt::Chat(_) | Prompt::Text(_) | Prompt::Tokens(_), None) => {}
        }
        Ok(request)
    }
}

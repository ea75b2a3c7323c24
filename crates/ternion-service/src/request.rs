//! What to generate. Every front end translates to this.

use std::sync::Arc;

use ternion_text::{Conversation, Format, Tool};

use crate::{Error, Result, Sampling, limits};

/// What the model starts from.
#[derive(Clone, Debug)]
pub enum Prompt {
    /// To be answered through the chat template.
    Chat(Conversation),
    /// To be continued.
    Text(String),
    /// Likewise, and taken as they are.
    Tokens(Vec<u32>),
}

/// Whether the model calls one of a conversation's tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// If it likes.
    #[default]
    Auto,
    /// It must, and says nothing else.
    Required,
    /// It must call this one, once.
    Named(String),
}

/// A prompt and its settings.
#[derive(Clone, Debug)]
pub struct Request {
    /// The prompt.
    pub prompt: Prompt,
    /// The text that follows the answer to a [`Prompt::Text`], for a model that can fill in the middle.
    pub suffix: Option<String>,
    /// By default it goes on to a stop or the context's end.
    pub max_tokens: Option<usize>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Strings that end the text, and are left out of it.
    pub stop: Vec<String>,
    /// Tokens that end it, besides the checkpoint's.
    pub stop_tokens: Vec<u32>,
    /// Goes on past the checkpoint's stop tokens.
    pub ignore_eos: bool,
    /// See [`ternion_engine::Request::logprobs`].
    pub logprobs: Option<usize>,
    /// See [`ternion_engine::Request::score_prompt`].
    pub score_prompt: bool,
    /// Whether it calls tools.
    pub tool_choice: ToolChoice,
    /// Otherwise the first call ends the answer.
    pub parallel_calls: bool,
    /// What the answer fits, unless it is a call.
    pub format: Option<Format>,
    /// The most tokens of thinking, after which it is closed for the model.
    pub thinking_budget: Option<usize>,
    /// No stop token or stop string ends an answer of fewer tokens.
    pub min_tokens: usize,
    /// Only requests with the same salt share cached prefixes.
    pub cache_salt: Option<Arc<str>>,
    /// The name of one of the adapters that the model was loaded with.
    pub adapter: Option<Arc<str>>,
    /// Takes the thinking out of a chat's text. Tools and schemas always do, and so does a model that marks its
    /// thinking with control tokens.
    pub separates_reasoning: bool,
}

impl Request {
    /// With the checkpoint's settings.
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            suffix: None,
            max_tokens: None,
            sampling: Sampling::default(),
            stop: Vec::new(),
            stop_tokens: Vec::new(),
            ignore_eos: false,
            logprobs: None,
            score_prompt: false,
            tool_choice: ToolChoice::Auto,
            parallel_calls: true,
            format: None,
            thinking_budget: None,
            min_tokens: 0,
            cache_salt: None,
            adapter: None,
            separates_reasoning: false,
        }
    }

    /// Refuses settings that are out of range. It needs no model.
    pub fn check(&self) -> Result<()> {
        limits::check_stops(&self.stop)?;
        limits::check_tools(self.tools(), &self.tool_choice)?;
        if let Prompt::Chat(conversation) = &self.prompt {
            limits::check_depth("messages", conversation.values())?;
            limits::check_images(conversation.images().count())?;
            if !conversation.beginning.is_empty() && (self.format.is_some() || self.tool_choice != ToolChoice::Auto) {
                let problem = "an answer that has been begun cannot be held to a schema or forced to call a tool";
                return Err(Error::request("messages", problem));
            }
        }
        limits::check_depth("schema", self.format.iter().filter_map(Format::schema))?;
        if let Some(most) = self.max_tokens.filter(|&most| most < self.min_tokens) {
            let problem = format!("at least {} tokens were asked for, and at most {most}", self.min_tokens);
            return Err(Error::request("min_tokens", problem));
        }
        self.sampling.check()
    }

    /// Those that the model may call.
    pub(crate) fn tools(&self) -> &[Tool] {
        match &self.prompt {
            Prompt::Chat(conversation) => &conversation.tools,
            Prompt::Text(_) | Prompt::Tokens(_) => &[],
        }
    }
}

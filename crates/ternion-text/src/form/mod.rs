//! The ways in which families of models write tool calls and thinking. Each has a module, with one [`Definition`].

mod deepseek;
mod definition;
mod gemma;
mod glm;
mod glm_turns;
mod granite;
mod harmony;
mod hermes;
mod inkling;
mod kimi;
mod lfm;
mod llama;
mod minimax;
mod mistral;
mod muse;
mod nemotron;
mod olmo;
pub(crate) mod parser;
mod phi;
mod spelling;
mod xml;

pub use self::definition::{BareStart, Definition, Envelope, Headers, Route};
pub use self::spelling::{ParameterTags, Spelling, Syntax, is_bare_key, is_in_bare_key};
use crate::Tokenizer;

/// What opens thinking, and what closes it.
pub type Tags = [&'static str; 2];

pub const THINKING_TAGS: [Tags; 4] =
    [["<think>", "</think>"], ["[THINK]", "[/THINK]"], ["<seed:think>", "</seed:think>"], gemma::THINKING];

/// How a model was taught to write calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Form {
    /// `<tool_call>{"name": "f", "arguments": {}}</tool_call>`
    #[default]
    Hermes,
    /// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`
    Xml,
    /// `{"name": "f", "parameters": {}}`
    Llama,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {}}]`
    MistralList,
    /// `[TOOL_CALLS]f[ARGS]{}`
    Mistral,
    /// `<|tool_call|>[{"name": "f", "arguments": {}}]`
    Granite,
    /// `<|tool_call>call:f{a:<|"|>text<|"|>}<tool_call|>`
    Gemma,
    /// `<|channel|>commentary to=functions.f<|message|>{}`
    Harmony,
    /// ` to=f<|message|><atem:function_calls><atem:invoke name="f"></atem:invoke></atem:function_calls>`
    Muse,
    /// `<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`
    Glm,
    /// The same, with a line for the name, each key and each value.
    GlmLines,
    /// `f\n{}`, as a turn of its own.
    GlmTurns,
    /// `<|tool_call_start|>[f(a=1)]<|tool_call_end|>`
    Lfm,
    /// `<function_calls>f(a=1)</function_calls>`
    Olmo,
    /// `<|tool_call|>[{"name": "f", "arguments": {}}]<|/tool_call|>`
    Phi,
    /// `<TOOLCALL>[{"name": "f", "arguments": {}}]</TOOLCALL>`
    Nemotron,
    /// `<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>`
    DeepSeek,
    /// The same, with `function` in the name's place, and then the name and the arguments in a code fence.
    DeepSeekFenced,
    /// `<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}<|tool_call_end|>`, within a section.
    Kimi,
    /// `<minimax:tool_call><invoke name="f"><parameter name="a">1</parameter></invoke></minimax:tool_call>`
    MiniMax,
    /// `f<|content_invoke_tool_json|>{"name":"f","args":{}}<|end_message|>`
    Inkling,
}

impl Form {
    /// Every form. A template has the first whose signs it shows.
    pub const ALL: [Self; 21] = [
        Self::Gemma,
        Self::Harmony,
        Self::Muse,
        Self::Inkling,
        Self::DeepSeekFenced,
        Self::DeepSeek,
        Self::Kimi,
        Self::MiniMax,
        Self::Glm,
        Self::GlmLines,
        Self::GlmTurns,
        Self::Lfm,
        Self::Olmo,
        Self::Phi,
        Self::Nemotron,
        Self::Xml,
        Self::Mistral,
        Self::MistralList,
        Self::Llama,
        Self::Granite,
        Self::Hermes,
    ];

    /// Those that models pick up from one another's transcripts, and so are read in any model's free answer.
    pub(crate) const COMMON: [Self; 5] = [Self::Xml, Self::Hermes, Self::Mistral, Self::Granite, Self::Llama];

    pub(crate) fn definition(self) -> &'static Definition {
        match self {
            Self::Hermes => &hermes::FORM,
            Self::Xml => &xml::FORM,
            Self::Llama => &llama::FORM,
            Self::MistralList => &mistral::LIST,
            Self::Mistral => &mistral::FORM,
            Self::Granite => &granite::FORM,
            Self::Gemma => &gemma::FORM,
            Self::Harmony => &harmony::FORM,
            Self::Muse => &muse::FORM,
            Self::Glm => &glm::FORM,
            Self::GlmLines => &glm::LINES,
            Self::GlmTurns => &glm_turns::FORM,
            Self::Lfm => &lfm::FORM,
            Self::Olmo => &olmo::FORM,
            Self::Phi => &phi::FORM,
            Self::Nemotron => &nemotron::FORM,
            Self::DeepSeek => &deepseek::FORM,
            Self::DeepSeekFenced => &deepseek::FENCED,
            Self::Kimi => &kimi::FORM,
            Self::MiniMax => &minimax::FORM,
            Self::Inkling => &inkling::FORM,
        }
    }

    /// The form that a template's `source` gives away.
    pub(crate) fn of_source(source: &str) -> Option<Self> {
        let shows = |signs: &&[&str]| signs.iter().all(|sign| source.contains(sign));
        Self::ALL.into_iter().find(|form| form.definition().source_signs.iter().any(shows))
    }

    /// The form of a `text` in which a template has laid out a call of `trial_call`, or described calls.
    pub(crate) fn of_trial(text: &str) -> Self {
        let shows = |form: &Self| form.definition().trial_sign.is_some_and(|sign| text.contains(sign));
        Self::ALL.into_iter().find(shows).unwrap_or_default()
    }

    /// How its messages begin, if every one has a header.
    pub(crate) fn headers(self) -> Option<&'static Headers> {
        self.definition().envelope.as_ref()?.headers.as_ref()
    }

    /// Whether an answer's text would not show where its thinking ends, since control tokens mark that.
    pub fn hides_thinking(self, tokenizer: &Tokenizer, thinking: Thinking) -> bool {
        let is_closer_special = match thinking {
            Thinking::Possible([_, closer]) | Thinking::Open([_, closer]) => tokenizer.is_special(closer),
            Thinking::Unexpected | Thinking::InHeader(_) => false,
        };
        is_closer_special || self.definition().envelope.is_some()
    }

    /// The special tokens that an answer's readers must see: those of thinking and messages, and with `of_calls` those
    /// of calls too.
    pub fn markers(self, tokenizer: &Tokenizer, of_calls: bool) -> Vec<u32> {
        let forms = Self::COMMON.into_iter().chain([self]).filter(|_| of_calls);
        let of_calls = forms.flat_map(|form| form.definition().markers);
        let markers = THINKING_TAGS.as_flattened().iter().chain(self.definition().controls).chain(of_calls);
        markers.filter(|marker| tokenizer.is_special(marker)).filter_map(|marker| tokenizer.token_id(marker)).collect()
    }

    /// Adds the tokens that end its answers to a checkpoint's `stop_tokens`, and removes those that end only a message.
    pub fn correct_stop_tokens(self, tokenizer: &Tokenizer, stop_tokens: &mut Vec<u32>) {
        let Definition { stops, envelope, .. } = self.definition();
        let breaks = envelope.iter().flat_map(|envelope| envelope.breaks).filter(|marker| !stops.contains(marker));
        let breaks: Vec<u32> = breaks.filter_map(|marker| tokenizer.token_id(marker)).collect();
        stop_tokens.retain(|token| !breaks.contains(token));
        for token in stops.iter().filter_map(|marker| tokenizer.token_id(marker)) {
            if !stop_tokens.contains(&token) {
                stop_tokens.push(token);
            }
        }
    }
}

/// What a prompt leaves the model to do about thinking.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Thinking {
    /// The template knows of none, or has closed it.
    #[default]
    Unexpected,
    /// The model may open it.
    Possible(Tags),
    /// The template has opened it.
    Open(Tags),
    /// The answer begins in a message's header, with which a model of this form chooses whether to think.
    InHeader(Form),
}

//! The ways in which families of models write tool calls and thinking.

pub const TAG: &str = "<tool_call>";
pub const TAG_END: &str = "</tool_call>";
pub const FUNCTION: &str = "<function=";
pub const FUNCTION_END: &str = "</function>";
pub const GRANITE: &str = "<|tool_call|>";
pub const LLAMA: &str = "<|python_tag|>";
pub const MISTRAL: &str = "[TOOL_CALLS]";
pub const MISTRAL_ID: &str = "[CALL_ID]";
pub const MISTRAL_ARGUMENTS: &str = "[ARGS]";

/// What a call can begin with, anywhere in an answer.
pub const OPENERS: [&str; 5] = [TAG, FUNCTION, GRANITE, LLAMA, MISTRAL];
/// The parts of calls that a vocabulary may have as special tokens.
pub const CALL_MARKERS: [&str; 7] = [TAG, TAG_END, GRANITE, LLAMA, MISTRAL, MISTRAL_ID, MISTRAL_ARGUMENTS];

/// What opens thinking, and what closes it.
pub type Tags = [&'static str; 2];

pub const THINKING_TAGS: [Tags; 3] =
    [["<think>", "</think>"], ["[THINK]", "[/THINK]"], ["<seed:think>", "</seed:think>"]];

/// How a model was taught to write calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Form {
    /// `<tool_call>{"name": "f", "arguments": {}}</tool_call>`, as in Hermes, Qwen 2.5 and 3, and Granite 4.
    #[default]
    Hermes,
    /// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`, as in Qwen3-Coder and Qwen 3.5.
    Xml,
    /// `{"name": "f", "parameters": {}}`
    Llama,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {}}]`
    MistralList,
    /// `[TOOL_CALLS]f[ARGS]{}`
    Mistral,
    /// `<|tool_call|>[{"name": "f", "arguments": {}}]`
    Granite,
}

/// Calls with JSON for arguments are spelled `{opener}{first}{call}{between}{call}{last}`, where each call is
/// `{before_name}f{before_arguments}{}{after_arguments}`.
pub struct Spelling {
    pub opener: &'static str,
    pub first: &'static str,
    pub between: &'static str,
    pub last: &'static str,
    pub before_name: &'static str,
    pub before_arguments: &'static str,
    pub after_arguments: &'static str,
}

impl Form {
    /// Whether an answer that is only JSON can be a call.
    pub(crate) fn has_bare_calls(self) -> bool {
        matches!(self, Self::Llama | Self::Granite | Self::MistralList)
    }

    /// Those that its models write. Granite 3.1 often spells the plain tag in place of its token.
    pub(crate) fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::Xml => &[TAG],
            Self::Llama => &[LLAMA],
            Self::MistralList | Self::Mistral => &[MISTRAL],
            Self::Granite => &[GRANITE, TAG],
        }
    }

    /// Raw text between tags cannot be held to a schema, so the XML form borrows the JSON of its predecessor.
    pub(crate) fn spelling(self) -> Spelling {
        let list = |opener| Spelling {
            opener,
            first: "[",
            between: ", ",
            last: "]",
            before_name: "{\"name\": \"",
            before_arguments: "\", \"arguments\": ",
            after_arguments: "}",
        };
        match self {
            Self::Granite => list(GRANITE),
            Self::MistralList => list(MISTRAL),
            Self::Hermes | Self::Xml => {
                Spelling { first: "\n", between: "\n</tool_call>\n<tool_call>\n", last: "\n</tool_call>", ..list(TAG) }
            }
            Self::Llama => {
                Spelling { first: "", between: "; ", last: "", before_arguments: "\", \"parameters\": ", ..list("") }
            }
            Self::Mistral => Spelling {
                opener: MISTRAL,
                first: "",
                between: MISTRAL,
                last: "",
                before_name: "",
                before_arguments: MISTRAL_ARGUMENTS,
                after_arguments: "",
            },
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
}

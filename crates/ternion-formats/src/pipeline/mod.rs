//! What stands around a network that embeds or ranks texts: how a text is laid out, and how its hidden states become a
//! result. sentence-transformers keeps this in files of its own.

mod modules;

use std::collections::BTreeMap;
use std::path::Path;

pub use modules::{MODULES, files_of_modules};
use ternion_plan::{Activation, Pooling, Projection};

use crate::json::Object;
use crate::{Result, file};

const NETWORK_SETTINGS: &str = "sentence_bert_config.json";
const MODEL_SETTINGS: &str = "config_sentence_transformers.json";
/// The files that are read beside [`MODULES`], if they exist.
pub const SETTINGS: [&str; 2] = [NETWORK_SETTINGS, MODEL_SETTINGS];

/// What a model that does not generate is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// It gives a vector for a text.
    Embed,
    /// It gives a score for a query and a document.
    Rerank,
}

impl Task {
    /// What a model with this task does, or one with none.
    pub fn describe(task: Option<Self>) -> &'static str {
        match task {
            None => "generates text",
            Some(Self::Embed) => "embeds texts",
            Some(Self::Rerank) => "reranks documents",
        }
    }
}

/// From hidden states to a sequence's result.
#[derive(Clone)]
pub enum Head {
    /// The results of `poolings`, side by side, pass through `steps`.
    Pooled {
        /// At least one.
        poolings: Vec<Pooling>,
        /// In order.
        steps: Vec<Step>,
    },
    /// The family's own classifier, with this many labels.
    Classifier(usize),
    /// The last token's logits of these ids, or by default of `no` and `yes`.
    Verdict(Option<Vec<u32>>),
}

/// One thing that is done to a pooled vector.
#[derive(Clone)]
pub enum Step {
    /// `activation(projection(x))`, with `x` itself or another projection of it added if there is a residual.
    Dense {
        /// With its bias.
        projection: Box<Projection>,
        /// With none, it is linear.
        activation: Option<Activation>,
        /// The inner one is absent where `x` has the result's width already.
        residual: Option<Option<Box<Projection>>>,
    },
    /// With this weight and bias.
    LayerNorm([Vec<f32>; 2]),
    /// Scales it to a length of one.
    Normalize,
}

/// How texts become the text that is tokenized.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Layout {
    /// The prompt and then the text, within the tokenizer's own frame for one text or for a pair.
    #[default]
    Framed,
    /// As messages, through the chat template.
    Chat {
        /// Whether the header of a reply follows.
        opens_reply: bool,
    },
    /// A text with `{query}`, `{document}` and perhaps `{prompt}` in it.
    Form(String),
}

/// All of it.
#[derive(Clone)]
pub struct Pipeline {
    /// What its result means.
    pub task: Task,
    /// What makes that.
    pub head: Head,
    /// Of two logits, whether the first is that of a match. Usually the second is.
    pub match_is_first: bool,
    /// The longest input that it was meant for, if that is less than the network takes.
    pub max_tokens: Option<usize>,
    /// How many leading numbers of a vector are given by default.
    pub dimensions: Option<usize>,
    /// How an input is written.
    pub layout: Layout,
    /// Whether texts are put in lower case first.
    pub lowercases: bool,
    /// What may be put before a text, by name.
    pub prompts: BTreeMap<String, String>,
    /// What is put there otherwise.
    pub default_prompt: String,
    /// Whether a prompt's tokens count in the pooling.
    pub pools_prompt: bool,
}

impl Pipeline {
    /// One with no prompts, and no limit of its own.
    pub fn new(task: Task, head: Head) -> Self {
        Self {
            task,
            head,
            match_is_first: false,
            max_tokens: None,
            dimensions: None,
            layout: Layout::Framed,
            lowercases: false,
            prompts: BTreeMap::new(),
            default_prompt: String::new(),
            pools_prompt: true,
        }
    }

    /// That of a folder whose hidden states are this wide. Where its modules have no head, `otherwise` stands in.
    pub fn read(folder: &Path, hidden_size: usize, otherwise: Option<Self>) -> Result<Option<Self>> {
        let Some(mut pipeline) = modules::read(folder, hidden_size)?.or(otherwise) else { return Ok(None) };
        if let Some(tokenizer) = Object::read_optional(&folder.join(file::TOKENIZER_CONFIG))? {
            // Transformers writes 10^30 for no limit.
            let limit = tokenizer.get("model_max_length").and_then(|limit| limit.as_u64());
            pipeline.max_tokens = limit.and_then(|limit| limit.try_into().ok()).filter(|&limit| limit >= 2);
        }
        if let Some(settings) = Object::read_optional(&folder.join(NETWORK_SETTINGS))? {
            pipeline.apply_network_settings(&settings)?;
        }
        if let Some(settings) = Object::read_optional(&folder.join(MODEL_SETTINGS))? {
            pipeline.apply_model_settings(&settings)?;
        }
        Ok(Some(pipeline))
    }

    /// Its longest input, on a network that takes so many tokens.
    pub fn context_within(&self, positions: usize) -> usize {
        self.max_tokens.map_or(positions, |most| most.min(positions))
    }

    /// Whether its network also generates, as a reranker does that only compares two of a chat model's logits.
    pub fn also_generates(&self) -> bool {
        matches!(self.head, Head::Verdict(_))
    }

    /// Whether its vectors have a length of one.
    pub fn normalizes(&self) -> bool {
        matches!(&self.head, Head::Pooled { steps, .. } if matches!(steps.last(), Some(Step::Normalize)))
    }

    fn apply_network_settings(&mut self, settings: &Object) -> Result<()> {
        self.max_tokens = settings.integer("max_seq_length", 2..=usize::MAX)?.or(self.max_tokens);
        self.lowercases = settings.is_set("do_lower_case")?;
        if settings.object("modality_config")?.is_some_and(|modalities| modalities.mentions("message")) {
            let options = settings.get("processing_kwargs").map(|all| &all["chat_template"]);
            self.layout = Layout::Chat { opens_reply: options.is_some_and(|it| it["add_generation_prompt"] == true) };
            self.default_prompt.clear();
        }
        Ok(())
    }

    fn apply_model_settings(&mut self, settings: &Object) -> Result<()> {
        match settings.string("model_type")? {
            Some("CrossEncoder") => self.task = Task::Rerank,
            Some("SentenceTransformer") | None => {}
            Some(other) => {
                let problem =
                    format_args!("is `{other:.100}`; only `SentenceTransformer` and `CrossEncoder` are supported");
                return Err(settings.error("model_type", problem));
            }
        }
        self.dimensions = settings.integer("truncate_dim", 1..=usize::MAX)?;
        if let Some(prompts) = settings.object("prompts")? {
            for name in prompts.keys() {
                self.prompts.insert(name.into(), prompts.string(name)?.unwrap_or_default().into());
            }
        }
        let named = |name: &serde_json::Value| self.prompts.get(name.as_str()?).cloned();
        if let Some(prompt) = settings.typed("default_prompt_name", "the name of one of the `prompts`", named)? {
            self.default_prompt = prompt;
        }
        Ok(())
    }
}

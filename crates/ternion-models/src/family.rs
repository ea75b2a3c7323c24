//! What a family tells the rest of Ternion about itself.

use std::fmt::Debug;

use serde_json::Value as Json;
use ternion_formats::json::Object;
use ternion_formats::packing::{LinearClass, Quantization};
use ternion_formats::{Result, folder, gguf};

use ternion_plan::{Pooling, Value};

use crate::convert::Export;
use crate::gguf::{Metadata, ollama};
use crate::heads::Head;
use crate::layers::{Decoder, Net, Recorded};

/// A family's network, with the sizes and constants of one checkpoint.
pub trait Network: Debug + Send + Sync {
    /// The sizes of its two ends.
    fn decoder(&self) -> &Decoder;

    /// Records the pass from token ids to logits, or to hidden states if [`Net::gives_states`].
    fn forward(&self, net: &mut Net<'_>) -> Recorded;

    /// Whether its tokens see later ones too, so that it cannot generate.
    fn is_two_way(&self) -> bool {
        false
    }

    /// The width of the hidden states that it gives.
    fn state_width(&self) -> usize {
        self.decoder().hidden_size
    }

    /// Records the classifier that transformers puts on its hidden states `x`, to a logit for each of `labels`.
    fn classify(&self, net: &mut Net<'_>, x: Value, labels: usize) -> Recorded {
        let last = net.plan.pool(Pooling::Last, x);
        net.linear("score", last, labels, false)
    }

    /// The draft head that its checkpoints may have beside it.
    fn own_head(&self) -> Option<Box<dyn Head>> {
        None
    }

    /// Says what `convert` writes for mlx-lm beyond the source's own keys and names, and what mlx-lm would get wrong.
    fn export(&self, _mlx: &mut Export<'_>) -> Result<()> {
        Ok(())
    }
}

/// Reads the language model's part of a `config.json`, in which the defaults have been filled in.
pub type FromConfig = fn(&Object) -> Result<Box<dyn Network>>;
/// Reads a GGUF file's keys, and says where its tensors are.
pub type FromGguf = fn(&Metadata<'_>) -> Result<(Box<dyn Network>, gguf::TensorMap)>;

/// How a family's checkpoints are recognized and read.
pub struct Family {
    /// Its values of `model_type`. The first is the one that `convert` writes.
    pub model_types: &'static [&'static str],
    /// Its name under `architectures`, if its published configs have no `model_type`.
    pub class: Option<&'static str>,
    /// Whether a config is its own, if another family has the same `model_type`.
    pub claims: Option<fn(&Object) -> Result<bool>>,
    /// What its class in transformers assumes for the keys that a config leaves out. Flags are false unless listed.
    pub defaults: fn() -> Json,
    pub from_config: FromConfig,
    /// The token that ends a reply when no file names one.
    pub stop_token: Option<u32>,
    pub safetensors: folder::TensorMap,
    /// Set if it is trained with ternary weights. It gives their class where a config implies one and declares none.
    pub ternary: Option<fn(&Quantization) -> Option<LinearClass>>,
    pub gguf: Option<GgufForm>,
    /// Set if it has rerankers whose files are those of a chat model: their prompt, and its usual instruction.
    pub reranker: Option<[&'static str; 2]>,
}

/// A family as llama.cpp's converter writes it.
pub struct GgufForm {
    /// Its values of `general.architecture`.
    pub architectures: &'static [&'static str],
    /// Whether a file is its own, if another family has the same `general.architecture`.
    pub claims: Option<fn(&Metadata<'_>) -> Result<bool>>,
    /// The keys that it reads besides the common ones. Any other key that could change the arithmetic is refused.
    pub keys: &'static [&'static str],
    /// Whether it reads layers for multi-token prediction, which may also come as a file of their own.
    pub has_draft_head: bool,
    pub read: FromGguf,
    /// Corrects the tokenizer and the template.
    pub repair: gguf::Repair,
}

impl Family {
    /// One with no quirks, and no GGUF.
    pub const fn new(model_types: &'static [&'static str], defaults: fn() -> Json, from_config: FromConfig) -> Self {
        Self {
            model_types,
            class: None,
            claims: None,
            defaults,
            from_config,
            stop_token: None,
            safetensors: folder::TensorMap::USUAL,
            ternary: None,
            gguf: None,
            reranker: None,
        }
    }

    /// The language model's part of `file`, with the defaults for its absent keys.
    pub fn complete(&self, file: &Object) -> Result<Object> {
        Ok(file.text_part()?.with_defaults(&(self.defaults)()))
    }
}

impl GgufForm {
    /// One with no quirks.
    pub const fn new(architectures: &'static [&'static str], read: FromGguf) -> Self {
        Self { architectures, claims: None, keys: &[], has_draft_head: false, read, repair: ollama::name_pre_tokenizer }
    }
}

//! Draft heads: a few layers that guess a model's next tokens from its hidden states. Each kind is one file.

mod eagle3;
mod gemma4_assistant;
pub mod mtp;
pub mod mtp_streams;
pub mod next_layer;

use std::path::Path;

use ternion_formats::folder::{self, Folder};
use ternion_formats::gguf::{Gguf, Header, SideFile};
use ternion_formats::json::Object;
use ternion_formats::packing::Quantization;
use ternion_formats::{Error, Result, Weights, file};
use ternion_plan::{AttentionSpec, Builder, Cache, LinearLayer, Plan, Value, WeightSource};

use crate::gguf::{ARCHITECTURE, Metadata};
use crate::layers::{Attention, Embedding, Net, Recorded, Trace};
use crate::model::record_traced;
use crate::{Checkpoint, ModelConfig, check_config, check_gguf, registry};

const KINDS: &str = "only the MTP layers of Qwen, DeepSeek and GLM, Gemma 4's assistants and EAGLE-3 are supported";

/// A kind of head, with the sizes of one checkpoint.
pub trait Head: Send + Sync {
    /// Records both of [its parts](Builder::end_following), up to the logits.
    fn record(&self, net: &mut Net<'_>, model: &Trace) -> Recorded;

    /// If it can be among a model's own weights: the module that shows it there.
    fn first_module(&self) -> Option<String> {
        None
    }

    /// Whether it reads the model's last hidden states.
    fn reads_last_states(&self) -> bool {
        true
    }
}

/// A head that has been opened for a model.
pub struct DraftHead {
    head: Box<dyn Head>,
    /// `None` if they are among the model's.
    pub weights: Option<Box<dyn Weights>>,
    /// Whether its logits come from its own table of embeddings.
    pub tied_head: bool,
}

impl DraftHead {
    /// The one among a model's own `weights`, if there is one.
    pub fn within(config: &ModelConfig, weights: &dyn Weights) -> Option<Self> {
        let head = config.network.own_head()?;
        weights.has_module(&head.first_module()?).then_some(Self { head, weights: None, tied_head: false })
    }

    /// Opens a folder or a GGUF file for `model`. `None` if that is no head.
    pub fn open(path: &Path, model: &Checkpoint) -> Result<Option<Self>> {
        if !path.is_dir() {
            let file = Gguf::open_any(path)?;
            return (file.side() == Some(SideFile::DraftHead)).then(|| Self::open_gguf(file, model)).transpose();
        }
        let config = Object::read_optional(&path.join(file::CONFIG))?.filter(|it| SideFile::of_config(it).is_some());
        let open = |config: Object| match gemma4_assistant::claims(&config) {
            true => gemma4_assistant::from_folder(path, &config, &model.config),
            false => eagle3::from_folder(path, &config, &model.config),
        };
        config.map(open).transpose()
    }

    fn open_gguf(file: Gguf, model: &Checkpoint) -> Result<Self> {
        let architecture = Metadata::new(&file.metadata, &file.tensors)?.architecture;
        let map = model.weights.gguf_map().filter(|map| map.architecture == architecture);
        match (architecture, model.config.network.own_head().zip(map)) {
            (eagle3::ARCHITECTURE, _) => eagle3::from_gguf(file, &model.config),
            (gemma4_assistant::ARCHITECTURE, _) => gemma4_assistant::from_gguf(file, &model.config),
            (_, Some((head, map))) => {
                // Such a file also repeats the ends of its model.
                let mut map = map.clone();
                map.spare.extend(["token_embd.", "output"].map(String::from));
                Ok(Self { head, weights: Some(file.into_weights(map)?), tied_head: false })
            }
            (_, None) => {
                let problem = format!("is `{architecture:.100}`; {KINDS}, and MTP layers only with their model's GGUF");
                Err(file.metadata.error(ARCHITECTURE, problem))
            }
        }
    }

    /// Records the model, and then this head on the builder that `beside` gives. Returns their plans.
    pub fn record(
        &self,
        (builder, config, weights): (Builder, &ModelConfig, &dyn WeightSource),
        beside: impl FnOnce(&mut Plan) -> Builder,
        own_weights: &dyn WeightSource,
    ) -> ternion_plan::Result<[Plan; 2]> {
        let trace = Trace { keeps_all_rows: self.head.reads_last_states(), ..Trace::default() };
        let (mut plan, trace) = record_traced(builder, config, weights, trace)?;
        let mut net = Net::new(beside(&mut plan), own_weights, self.tied_head);
        let logits = self.head.record(&mut net, &trace)?;
        Ok([plan, net.plan.finish(logits)])
    }
}

/// Like [`check_config`], for what may also be a head.
pub fn check_draft_config(file: &Object) -> Result<Quantization> {
    if SideFile::of_config(file).is_none() {
        return check_config(file);
    }
    if !gemma4_assistant::claims(file) {
        eagle3::check_kind(file)?;
    }
    Quantization::parse(file)
}

/// Like [`check_gguf`], likewise.
pub fn check_draft_gguf(header: &Header) -> Result<()> {
    if runs_gguf_head(header) { Ok(()) } else { check_gguf(header) }
}

/// Whether this is the header of a head, and of a kind that runs.
pub fn runs_gguf_head(header: &Header) -> bool {
    let runs =
        |name| [eagle3::ARCHITECTURE, gemma4_assistant::ARCHITECTURE].contains(&name) || registry::has_draft_head(name);
    SideFile::of_part(header) == Some(SideFile::DraftHead)
        && header.metadata.get(ARCHITECTURE).and_then(|name| name.as_str()).is_some_and(runs)
}

fn open_folder(
    path: &Path,
    file: &Object,
    map: &'static folder::TensorMap,
    width: usize,
    tied: bool,
) -> Result<Folder> {
    Folder::open(
        path,
        folder::Config { map, quantization: Quantization::parse(file)?, hidden_size: width, tied_head: tied },
    )
}

/// Refuses a head that states another size than its model's.
fn expect_size(path: &Path, what: &str, own: usize, of_model: usize) -> Result<()> {
    let problem = format!("this head was made for a model whose {what} is {own}, and this model's is {of_model}");
    if own == of_model { Ok(()) } else { Err(Error::file(path, problem)) }
}

/// The error for a model whose trace lacks `what`.
fn lacks(what: &str) -> ternion_plan::Error {
    ternion_plan::Error::Invalid(format!("the draft head was not made for this model, which has no {what} for it"))
}

/// The model's hidden states after its last norm, for every token.
fn last_states(net: &mut Net<'_>, model: &Trace) -> Recorded<Value> {
    let (x, norm) = model.last.ok_or_else(|| lacks("last norm"))?;
    let x = net.plan.tap(x);
    Ok(net.plan.rms_norm(x, norm))
}

/// A head's one layer, as far as its own steps have come before attention.
struct Step<Residual> {
    /// What the step passes on to the next.
    states: Value,
    residual: Residual,
    /// The input of attention.
    input: Value,
    key_value: [LinearLayer; 2],
    cache: Cache,
    spec: AttentionSpec,
}

/// Records the part that follows the model, which only fills the head's cache, and then the start of the head's own step.
/// `inputs` turns embeddings and states into the residual stream and the input of attention.
fn follow_model<Residual>(
    net: &mut Net<'_>,
    embedding: &Embedding,
    attention: &Attention,
    of_model: Value,
    inputs: impl Fn(&mut Net<'_>, Value, Value) -> (Residual, Value),
) -> Recorded<Step<Residual>> {
    let embeddings = embedding.of_next_tokens(net);
    let rotations = attention.rotations(net);
    let (_, h) = inputs(net, embeddings, of_model);
    let key_value = attention.load_key_value(net, "self_attn", h)?.map(|it| net.plan.layer(it, 1.0));
    let mut spec = attention.spec(net, "self_attn", rotations, None)?;
    let keys_and_values = net.plan.project(h, key_value);
    let cache = net.plan.cache(keys_and_values, spec);
    net.plan.fill_cache(cache, keys_and_values, spec);
    let [states, own_states] = net.plan.end_following(of_model);

    let embeddings = embedding.of_tokens(net);
    spec.rotations = attention.rotations(net);
    let (residual, input) = inputs(net, embeddings, own_states);
    Ok(Step { states, residual, input, key_value, cache, spec })
}

//! Tensors by the names that models ask for, whichever program saved them.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::tensor::Tensor;
use crate::{Error, Result, shards};

/// The start of a name, and what a checkpoint has in its place. The first that fits applies.
pub type Prefixes = &'static [(&'static str, &'static str)];

/// A language model beside a vision tower, as mlx-lm saves it.
pub const NESTED_BY_MLX: Prefixes = &[("model.", "language_model.model."), ("lm_head.", "language_model.lm_head.")];
/// A language model beside a vision tower: as transformers saves most and SmolVLM, as mlx-lm does, and without its head.
const NESTED: [Prefixes; 4] = [
    &[("model.", "model.language_model.")],
    &[("model.", "model.text_model.")],
    NESTED_BY_MLX,
    &[("model.", "language_model.")],
];

/// How a family's safetensors differ from the names that its forward pass asks for.
pub struct TensorMap {
    /// Its own starts of names. With none, they may be those of a language model beside a vision tower.
    pub prefixes: Prefixes,
    /// Those that mlx-lm gives it, if they are others.
    pub mlx_prefixes: Prefixes,
    /// The ends of the modules whose floats transformers stores as `[input][output]`. mlx-lm does not.
    pub transposed: &'static [&'static str],
    /// The ends of tensors that some checkpoints have, and that are not weights.
    pub buffers: &'static [&'static str],
    /// The start of a stored name that a model saved without its head lacks.
    pub root: &'static str,
    /// Parts of names, and other spellings that they have had.
    pub aliases: &'static [(&'static str, &'static str)],
    /// A feed-forward block with its gate and up projections in one matrix.
    pub fused_feed_forward: Option<FusedFeedForward>,
    /// The tensor that stacks each expert's gate and then its up, and the one that stacks their downs.
    pub fused_experts: Option<[&'static str; 2]>,
    /// Whether the first of those has the rows of the gate and of the up in turn.
    pub interleaves_experts: bool,
    /// The gate, up and down projections of experts that are stored one by one.
    pub expert_parts: Option<[&'static str; 3]>,
    /// Whether transformers stores its experts with biases, with the rows of their gates and ups in turn, and either as
    /// floats with a row for each input or as MXFP4.
    pub alternating_experts: bool,
    /// Whether a fused stack of experts may have a row for each input, which only its shape shows.
    pub may_transpose_experts: bool,
    /// The ends of its own names for routers, and for projections that do not read the residual stream.
    pub atypical_modules: &'static [&'static str],
    /// The norms that multiply by one more than what is stored.
    pub centred_norms: Option<CentredNorms>,
}

impl TensorMap {
    /// That of a family which follows transformers' conventions throughout.
    pub const USUAL: Self = Self {
        prefixes: &[],
        mlx_prefixes: &[],
        transposed: &[],
        buffers: &[],
        root: "model.",
        aliases: &[],
        fused_feed_forward: None,
        fused_experts: None,
        interleaves_experts: false,
        expert_parts: None,
        alternating_experts: false,
        may_transpose_experts: false,
        atypical_modules: &[],
        centred_norms: None,
    };
}

/// See [`TensorMap::fused_feed_forward`].
#[derive(Clone, Copy)]
pub struct FusedFeedForward {
    /// The end of the block's name.
    pub block: &'static str,
    /// What replaces that where the block is stored as three matrices after all.
    pub split: &'static str,
    /// The module with the gate's rows, and then the up's.
    pub gate_up: &'static str,
    /// The module of the down projection.
    pub down: &'static str,
}

impl FusedFeedForward {
    /// The name of `block` where it is stored as three matrices.
    pub fn split_name(&self, block: &str) -> String {
        block.replace(self.block, self.split)
    }
}

/// See [`TensorMap::centred_norms`].
#[derive(Clone, Copy)]
pub struct CentredNorms {
    /// Whether the tensor with this name is one of them.
    pub is_one: fn(&str) -> bool,
    /// Whether they are still centred in this checkpoint. A converter may have added the one.
    pub are_in: fn(&Tensors) -> bool,
}

/// The tensors of a folder.
pub struct Tensors {
    folder: PathBuf,
    stored: HashMap<String, Arc<Tensor>>,
    map: &'static TensorMap,
    prefixes: Prefixes,
    /// The stored names of those that have been required.
    used: RefCell<HashSet<String>>,
}

impl Tensors {
    pub(super) fn read(folder: &Path, map: &'static TensorMap) -> Result<Self> {
        Ok(Self::new(folder, shards::read_headers(folder)?, map))
    }

    /// Errors name `place`.
    pub(crate) fn new(place: &Path, stored: HashMap<String, Arc<Tensor>>, map: &'static TensorMap) -> Self {
        let is_used = |prefixes: &Prefixes| {
            prefixes.first().is_some_and(|(_, start)| stored.keys().any(|name| name.starts_with(start)))
        };
        let prefixes = match map.prefixes {
            _ if is_used(&map.mlx_prefixes) => map.mlx_prefixes,
            [] => NESTED.into_iter().find(is_used).unwrap_or_default(),
            own => own,
        };
        Self { folder: place.into(), stored, map, prefixes, used: RefCell::default() }
    }

    pub(super) fn part(&self, map: &'static TensorMap, belongs: impl Fn(&str) -> bool) -> Self {
        let own = self.stored.iter().filter(|(name, _)| belongs(name));
        Self::new(&self.folder, own.map(|(name, tensor)| (name.clone(), tensor.clone())).collect(), map)
    }

    /// All of them, in no order.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Tensor>> {
        self.stored.values()
    }

    /// The mean of all the numbers in the small tensors whose names end so. `None` if they cannot be read.
    pub fn mean_of(&self, end: &str) -> Option<f32> {
        const MOST_BYTES: u64 = 1 << 24;
        let (mut sum, mut count) = (0.0, 0);
        for tensor in self.iter().filter(|tensor| tensor.name.ends_with(end) && tensor.len <= MOST_BYTES) {
            let numbers = tensor.read_floats().ok()?;
            (sum, count) = (sum + numbers.iter().copied().map(f64::from).sum::<f64>(), count + numbers.len());
        }
        (count > 0).then(|| (sum / count as f64) as f32)
    }

    pub(super) fn find(&self, name: &str) -> Option<&Arc<Tensor>> {
        let get = |name: &str| self.stored.get(name).or_else(|| self.stored.get(self.headless(name)));
        let name = self.spell(name);
        get(&name).or_else(|| self.map.aliases.iter().find_map(|(usual, other)| get(&name.replace(usual, other))))
    }

    /// Whether the floats of `module` have a row for each input.
    pub(super) fn is_transposed(&self, module: &str) -> bool {
        self.prefixes != self.map.mlx_prefixes && self.map.transposed.iter().any(|end| module.ends_with(end))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    pub(crate) fn require(&self, name: &str) -> Result<&Arc<Tensor>> {
        let tensor = self.find(name).ok_or_else(|| {
            let name = self.spell(name);
            self.error(format_args!("tensor `{name}` is missing; do the weights match config.json?"))
        })?;
        self.used.borrow_mut().insert(tensor.name.clone());
        Ok(tensor)
    }

    /// Those whose names start with `prefix`, and that have not been required.
    pub(super) fn unused(&self, prefix: &str) -> impl Iterator<Item = &Arc<Tensor>> {
        let prefix = self.spell(prefix);
        self.all_unused().filter(move |tensor| {
            self.headless(&tensor.name).starts_with(self.headless(&prefix))
                && !self.map.buffers.iter().any(|end| tensor.name.ends_with(end))
        })
    }

    /// All that have been required.
    pub(super) fn used(&self) -> impl Iterator<Item = &Arc<Tensor>> {
        self.iter().filter(|tensor| self.used.borrow().contains(&tensor.name))
    }

    /// All that have not been required.
    pub(crate) fn all_unused(&self) -> impl Iterator<Item = &Arc<Tensor>> {
        self.iter().filter(|tensor| !self.used.borrow().contains(&tensor.name))
    }

    pub(crate) fn error(&self, problem: impl Display) -> Error {
        Error::file(&self.folder, problem)
    }

    fn headless<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(self.map.root).unwrap_or(name)
    }

    /// `name`, with the first components that this checkpoint gives it.
    pub(super) fn spell(&self, name: &str) -> String {
        spell(self.prefixes, name)
    }
}

/// What a checkpoint with these prefixes calls the tensor or the module that a model asks for as `name`.
pub fn spell(prefixes: Prefixes, name: &str) -> String {
    let replace = |&(asked, stored): &(&str, &str)| match asked.strip_suffix('.') == Some(name) {
        true => Some(stored.trim_end_matches('.').into()),
        false => Some(format!("{stored}{}", name.strip_prefix(asked)?)),
    };
    prefixes.iter().find_map(replace).unwrap_or_else(|| name.into())
}

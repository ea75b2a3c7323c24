//! Tensors by the names that models ask for, whichever program saved them.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::tensor::Tensor;
use crate::{Architecture, Error, Result, shards};

/// The start of a name, and what a checkpoint has in its place. The first that fits applies.
pub type Prefixes = &'static [(&'static str, &'static str)];

pub const MAMBA: Prefixes =
    &[("model.embed_tokens.", "backbone.embeddings."), ("model.norm.", "backbone.norm_f."), ("model.", "backbone.")];
pub const NESTED_BY_MLX: Prefixes = &[("model.", "language_model.model."), ("lm_head.", "language_model.lm_head.")];
/// A language model beside a vision tower, as transformers saves it, as mlx-lm does, and without its head.
const NESTED: [Prefixes; 3] = [&[("model.", "model.language_model.")], NESTED_BY_MLX, &[("model.", "language_model.")]];
/// Parts of names that were spelled otherwise before or since.
const RESPELLED: [(&str, &str); 5] = [
    (".block_sparse_moe.", ".mlp."),
    (".router.layer.", ".router."),
    (".embeddings.", ".embedding."),
    (".attn_sub_norm.", ".inner_attn_ln."),
    (".ffn_sub_norm.", ".ffn_layernorm."),
];

pub struct Tensors {
    folder: PathBuf,
    stored: HashMap<String, Arc<Tensor>>,
    prefixes: Prefixes,
    /// The stored names of those that have been required.
    used: RefCell<HashSet<String>>,
}

impl Tensors {
    pub fn read(folder: &Path, architecture: Architecture) -> Result<Self> {
        let stored = shards::read_headers(folder)?;
        let is_used = |prefixes: &Prefixes| stored.keys().any(|name| name.starts_with(prefixes[0].1));
        let prefixes = match architecture == Architecture::Mamba2 {
            true => MAMBA,
            false => NESTED.into_iter().find(is_used).unwrap_or_default(),
        };
        Ok(Self { folder: folder.into(), stored, prefixes, used: RefCell::default() })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Tensor>> {
        self.stored.values()
    }

    pub fn find(&self, name: &str) -> Option<&Arc<Tensor>> {
        let get = |name: &str| self.stored.get(name).or_else(|| self.stored.get(headless(name)));
        let name = self.spell(name);
        get(&name).or_else(|| RESPELLED.iter().find_map(|(usual, other)| get(&name.replace(usual, other))))
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    pub fn require(&self, name: &str) -> Result<&Arc<Tensor>> {
        let tensor = self.find(name).ok_or_else(|| {
            let name = self.spell(name);
            self.error(format_args!("tensor `{name}` is missing; do the weights match config.json?"))
        })?;
        self.used.borrow_mut().insert(tensor.name.clone());
        Ok(tensor)
    }

    /// Those whose names start with `prefix`, and that have not been required.
    pub fn unused(&self, prefix: &str) -> impl Iterator<Item = &Arc<Tensor>> {
        let prefix = self.spell(prefix);
        self.iter().filter(move |tensor| {
            headless(&tensor.name).starts_with(headless(&prefix)) && !self.used.borrow().contains(&tensor.name)
        })
    }

    pub fn error(&self, problem: impl Display) -> Error {
        Error::file(&self.folder, problem)
    }

    /// `name`, with the first components that this checkpoint gives it.
    pub fn spell(&self, name: &str) -> String {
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

/// A model saved without its head lacks the first component of each name.
fn headless(name: &str) -> &str {
    name.strip_prefix("model.").or_else(|| name.strip_prefix("backbone.")).unwrap_or(name)
}

//! Where a GGUF file has the weights that a model asks for.

use std::ops::Range;

use ternion_plan::ScanShape;

use crate::rows;

/// Modules as a model asks for them, and GGUF's names for them.
pub type Names = &'static [(&'static str, &'static str)];

const OUTSIDE_LAYERS: Names = &[
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("score", "cls.output"),
];

/// A family's names for its tensors, and how their rows differ from those in safetensors.
#[derive(Clone)]
pub struct TensorMap {
    /// The file's `general.architecture`, for messages.
    pub architecture: String,
    /// How many layers the model runs. Any after those predict further tokens.
    pub layers: usize,
    /// Modules that a file has outside the layers, by their whole names. If one is listed several times, the first name that the file has counts.
    pub outer: Vec<(String, &'static str)>,
    /// Likewise within a layer. A feed-forward block is listed by the start of its modules' names.
    pub inner: Vec<(String, &'static str)>,
    /// Modules that a file may have merged.
    pub fused: Vec<Fused>,
    /// Modules in which the two halves of each head, which RoPE pairs, are interleaved; and the width of a head.
    pub interleaved: Vec<(&'static str, usize)>,
    /// Set if the value heads of the delta rule take the key heads in turn, which is not their order in transformers.
    pub tiled_heads: Option<ScanShape>,
    /// Whether the layers were trained on inputs that are int8 by token. Two-bit blocks with one scale then run so.
    pub has_int8_inputs: bool,
    /// Whether a feed-forward block's up projection may have the rows of its gate before its own.
    pub has_gate_within_up: bool,
    /// The starts of the names of tensors that a file may have, and that the model is meant not to use.
    pub spare: Vec<String>,
}

/// A module whose outputs are runs of those of others.
#[derive(Clone)]
pub struct Fused {
    /// Its name within a layer.
    pub name: &'static str,
    /// How many runs there are.
    pub runs: usize,
    /// The modules in each run, with their widths there.
    pub parts: Vec<(&'static str, usize)>,
}

/// Where a projection's rows are.
pub(crate) struct Part {
    pub module: String,
    /// All of that module's.
    pub rows: usize,
    /// Those that belong to the projection, in its order.
    pub ranges: Vec<Range<usize>>,
}

impl Part {
    pub fn whole(module: &str, rows: usize) -> Self {
        Self { module: module.into(), rows, ranges: std::iter::once(0..rows).collect() }
    }
}

impl TensorMap {
    /// One that names only the embedding, the last norm, the head and a classifier in its place.
    pub fn new(architecture: &str, layers: usize) -> Self {
        Self {
            architecture: architecture.into(),
            layers,
            outer: OUTSIDE_LAYERS.iter().map(|&(asked, stored)| (asked.into(), stored)).collect(),
            inner: Vec::new(),
            fused: Vec::new(),
            interleaved: Vec::new(),
            tiled_heads: None,
            has_int8_inputs: false,
            has_gate_within_up: false,
            spare: Vec::new(),
        }
    }

    /// Adds modules of a layer, which are asked for after `prefix`. They go before those that are listed already.
    #[must_use]
    pub fn with_names(mut self, prefix: &str, names: Names) -> Self {
        self.inner.splice(..0, names.iter().map(|&(asked, stored)| (format!("{prefix}{asked}"), stored)));
        self
    }

    /// Adds modules outside the layers.
    #[must_use]
    pub fn with_outer_names(mut self, names: Names) -> Self {
        self.outer.extend(names.iter().map(|&(asked, stored)| (asked.into(), stored)));
        self
    }

    /// GGUF's name for a module or a tensor. One that it has no name for stays as it is, and is then found missing.
    pub(crate) fn stored(&self, name: &str, has: impl Fn(&str) -> bool) -> String {
        let suffix = [".weight", ".bias"].into_iter().find(|suffix| name.ends_with(suffix)).unwrap_or("");
        let module = &name[..name.len() - suffix.len()];
        let is_outer = self.outer.iter().any(|(asked, _)| asked == module);
        let (table, start, module) = match self.within_layer(module).filter(|_| !is_outer) {
            Some((start, module)) => (&self.inner, start, module),
            None => (&self.outer, String::new(), module),
        };
        let listed = table.iter().filter(|(asked, _)| asked == module).map(|(_, stored)| format!("{start}{stored}"));
        listed.min_by_key(|module| !has(module)).map_or_else(|| name.into(), |module| module + suffix)
    }

    /// If `module` is in a layer, the start of that layer's stored names, and the rest of its own. A draft head's modules are
    /// all in the layer after the last.
    pub(crate) fn within_layer<'a>(&self, module: &'a str) -> Option<(String, &'a str)> {
        if let Some(rest) = module.strip_prefix("mtp.") {
            return Some((format!("blk.{}.", self.layers), rest.strip_prefix("layers.0.").unwrap_or(rest)));
        }
        let (layer, rest) = module.strip_prefix("model.layers.")?.split_once('.')?;
        Some((format!("blk.{layer}."), rest))
    }

    /// Finds the gate, the up and the down of the stored `block`.
    pub(crate) fn feed_forward(
        &self,
        block: &str,
        hidden: usize,
        inner: usize,
        has: impl Fn(&str) -> bool,
    ) -> [Part; 3] {
        let parts = ["gate", "up", "down"];
        let suffix = if parts.iter().any(|part| has(&format!("{block}_{part}_shexp"))) { "_shexp" } else { "" };
        let [gate, up, down] = parts.map(|part| format!("{block}_{part}{suffix}"));
        let [gate, up] = match self.has_gate_within_up && !has(&gate) {
            true => [0, 1].map(|half| Part {
                module: up.clone(),
                rows: 2 * inner,
                ranges: rows::of_part(1, &[inner; 2], half),
            }),
            false => [gate, up].map(|module| Part::whole(&module, inner)),
        };
        [gate, up, Part::whole(&down, hidden)]
    }

    /// Finds the `rows` rows of the stored `module`, which a file may have reordered, or merged with those of others.
    pub(crate) fn locate(&self, module: &str, rows: usize, has: impl Fn(&str) -> bool) -> Part {
        let (layer, name) = module.rsplit_once('.').unwrap_or(("", module));
        let within = |fused: &Fused| {
            let index = fused.parts.iter().position(|&(part, _)| part == name)?;
            let merged = Some(format!("{layer}.{}", fused.name)).filter(|merged| !has(module) && has(merged))?;
            let widths = Vec::from_iter(fused.parts.iter().map(|&(_, width)| width));
            let rows = fused.runs * widths.iter().sum::<usize>();
            Some(Part { module: merged, rows, ranges: rows::of_part(fused.runs, &widths, index) })
        };
        let mut part = self.fused.iter().find_map(within).unwrap_or_else(|| Part::whole(module, rows));
        if let Some(&(_, width)) = self.interleaved.iter().find(|&&(interleaved, _)| interleaved == name) {
            let half = width / 2;
            let heads = part.ranges.iter().flat_map(|range| range.clone().step_by(width));
            let stored = heads.flat_map(|head| (0..width).map(move |row| head + row % half * 2 + row / half));
            part.ranges = stored.map(|row| row..row + 1).collect();
        }
        part
    }
}

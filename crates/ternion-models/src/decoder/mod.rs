//! What decoder-only models share: the embedding, the head, and the parts that their layers are made of.

mod attention;
mod feed_forward;
mod recurrence;
mod rope;

use std::ops::Range;

use ternion_checkpoint::{LayerConfig, ModelConfig, select_rows};
use ternion_plan::{Builder, Layer, Norm, Plan, Projection, Result, Value, WeightSource};

/// A model while it is being recorded. Module names are relative to the current layer.
pub struct Decoder<'a> {
    pub config: &'a ModelConfig,
    /// The current layer.
    pub layer: LayerConfig,
    pub plan: Builder,
    weights: &'a dyn WeightSource,
    rotations: Option<Value>,
    prefix: String,
    is_last_layer: bool,
}

impl<'a> Decoder<'a> {
    pub fn record(
        mut plan: Builder,
        config: &'a ModelConfig,
        weights: &'a dyn WeightSource,
        layer: fn(&mut Decoder<'_>, Value) -> Result<Value>,
    ) -> Result<Plan> {
        let table = plan.matrix(weights.embedding("model.embed_tokens", config.vocab_size, config.hidden_size)?);
        let mut x = plan.embed(table.scaled(config.multipliers.embedding));
        let turn = |it| plan.rotations(rope::frequencies(it, &config.rope_divisors), rope::magnitude(it));
        let rotations = config.attention.rope.as_ref().map(turn);

        let mut net = Self {
            config,
            layer: config.layers[0],
            plan,
            weights,
            rotations,
            prefix: String::new(),
            is_last_layer: false,
        };
        for (index, &kind) in config.layers.iter().enumerate() {
            (net.layer, net.prefix) = (kind, format!("model.layers.{index}."));
            net.is_last_layer = index + 1 == config.layers.len();
            x = layer(&mut net, x)?;
        }

        net.prefix.clear();
        let x = net.plan.outputs(x);
        let x = net.rms_norm("model.norm", x)?;
        let head = match config.tied_head {
            true => Layer::tied(table.scaled(config.multipliers.logits)),
            false => net.plan.layer(net.load("lm_head", x, config.vocab_size, false)?, config.multipliers.logits),
        };
        let [logits] = net.plan.project(x, [head]);
        Ok(net.plan.finish(logits))
    }

    /// `x + block(norm(x))`.
    pub fn residual(
        &mut self,
        norm: &str,
        x: Value,
        block: fn(&mut Decoder<'_>, Value) -> Result<Value>,
    ) -> Result<Value> {
        let h = self.rms_norm(norm, x)?;
        let h = block(self, h)?;
        Ok(self.plan.add(x, h))
    }

    /// Like [`Self::residual`], for the feed-forward block that ends a layer. No other token reads the result of the
    /// last layer's, so if that one is dense it takes only the tokens whose logits are wanted.
    pub fn closing_residual(
        &mut self,
        norm: &str,
        x: Value,
        block: fn(&mut Decoder<'_>, Value) -> Result<Value>,
    ) -> Result<Value> {
        let x = if self.is_last_layer && !self.layer.sparse { self.plan.outputs(x) } else { x };
        self.residual(norm, x, block)
    }

    pub fn rms_norm(&mut self, module: &str, x: Value) -> Result<Value> {
        let norm = self.norm(module, x.width)?;
        Ok(self.plan.rms_norm(x, norm))
    }

    pub fn norm(&mut self, module: &str, width: usize) -> Result<Norm> {
        let weight = self.numbers(&format!("{module}.weight"), width)?;
        Ok(self.plan.norm(weight, self.config.rms_norm_eps))
    }

    pub fn vector(&mut self, name: &str, len: usize) -> Result<Value> {
        Ok(self.plan.vector(self.numbers(name, len)?))
    }

    pub fn load(&self, module: &str, input: Value, outputs: usize, biased: bool) -> Result<Projection> {
        self.weights.projection(&self.path(module), outputs, input.width, biased)
    }

    /// Loads a projection whose outputs are `runs` runs of parts of these widths, and gives each part's rows.
    pub fn load_parts<const N: usize>(
        &self,
        module: &str,
        input: Value,
        (runs, widths): (usize, [usize; N]),
        biased: bool,
    ) -> Result<(Projection, [Vec<Range<usize>>; N])> {
        let run_width: usize = widths.iter().sum();
        let rows = std::array::from_fn(|part| {
            let starts = (0..runs).map(|run| run * run_width + widths[..part].iter().sum::<usize>());
            starts.map(|start| start..start + widths[part]).collect()
        });
        Ok((self.load(module, input, runs * run_width, biased)?, rows))
    }

    /// Like [`Self::load_parts`], with a projection for each part.
    pub fn load_split<const N: usize>(
        &self,
        module: &str,
        input: Value,
        parts: (usize, [usize; N]),
        biased: bool,
    ) -> Result<[Projection; N]> {
        let (whole, rows) = self.load_parts(module, input, parts, biased)?;
        Ok(rows.map(|rows| select_rows(&whole, &rows)))
    }

    pub fn project<const N: usize>(&mut self, x: Value, projections: [Projection; N]) -> [Value; N] {
        let layers = projections.map(|projection| self.plan.layer(projection, 1.0));
        self.plan.project(x, layers)
    }

    /// A block's last projection.
    pub fn project_to_stream(&mut self, module: &str, x: Value, biased: bool) -> Result<Value> {
        Ok(self.apply_to_stream(x, self.load(module, x, self.config.hidden_size, biased)?))
    }

    pub fn apply_to_stream(&mut self, x: Value, projection: Projection) -> Value {
        let layer = self.plan.layer(projection, self.config.multipliers.residual);
        let [out] = self.plan.project(x, [layer]);
        out
    }

    fn numbers(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.weights.vector(&self.path(name), len)
    }

    fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

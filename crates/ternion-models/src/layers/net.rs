//! A plan while it is being recorded, and the weights that go into it: projections, norms and vectors.

use ternion_formats::rows::{of_part, select_rows};
use ternion_plan::{Builder, Error, Layout, LinearLayer, Matrix, Norm, Projection, Value, Weight, WeightSource};

use super::{Sight, Trace};

/// What recording gives, unless a weight is missing or has the wrong shape.
pub type Recorded<T = Value> = ternion_plan::Result<T>;

/// Weights are asked for by name and shape. Within a layer, names are relative to it.
pub struct Net<'a> {
    pub plan: Builder,
    pub(super) weights: &'a dyn WeightSource,
    /// Whether the checkpoint's embedding is also its head.
    pub tied_head: bool,
    /// Whether the pass ends before the head, with a row for every token.
    pub gives_states: bool,
    /// Set if tokens see later ones.
    pub horizons: Option<Value>,
    /// Set if the pass takes images.
    pub sight: Option<Sight>,
    /// Their features, once the embeddings have been recorded.
    pub(super) features: Option<Value>,
    pub trace: Trace,
    prefix: String,
}

impl<'a> Net<'a> {
    pub fn new(plan: Builder, weights: &'a dyn WeightSource, tied_head: bool) -> Self {
        Self {
            plan,
            weights,
            tied_head,
            gives_states: false,
            horizons: None,
            sight: None,
            features: None,
            trace: Trace::default(),
            prefix: String::new(),
        }
    }

    /// The rows of `x` that the result is made of.
    pub fn outputs(&mut self, x: Value) -> Value {
        if self.gives_states { x } else { self.plan.outputs(x) }
    }

    /// `x` is the residual stream that the layer takes.
    pub fn enter_layer(&mut self, layer: usize, x: Value) {
        self.trace.layer_inputs.push(x);
        self.name_layer(layer);
    }

    /// For loading a layer's weights before it runs.
    pub fn name_layer(&mut self, layer: usize) {
        self.prefix = format!("model.layers.{layer}.");
        self.plan.set_layer(Some(layer));
    }

    /// For a part of a draft head, whose names start with `prefix`.
    pub fn enter(&mut self, prefix: &str) {
        self.prefix = prefix.into();
    }

    pub fn leave_layers(&mut self) {
        self.prefix.clear();
        self.plan.set_layer(None);
    }

    /// The weights of a norm.
    pub fn norm(&mut self, module: &str, width: usize, eps: f32) -> Recorded<Norm> {
        let weight = self.numbers(&format!("{module}.weight"), width)?;
        Ok(self.plan.norm(weight, eps))
    }

    pub fn rms_norm(&mut self, module: &str, x: Value, eps: f32) -> Recorded {
        let norm = self.norm(module, x.width, eps)?;
        Ok(self.plan.rms_norm(x, norm))
    }

    /// `residual + norm(x)`, in a family that normalizes the results of its blocks.
    pub fn add_normed(&mut self, residual: Value, module: &str, x: Value, eps: f32) -> Recorded {
        let norm = self.norm(module, x.width, eps)?;
        Ok(self.plan.norm_add(x, norm, residual, None))
    }

    /// A norm that has no weights.
    pub fn bare_norm(&mut self, width: usize, eps: f32) -> Norm {
        self.plan.norm(vec![1.0; width], eps)
    }

    /// A LayerNorm with a bias.
    pub fn layer_norm(&mut self, module: &str, x: Value, eps: f32) -> Recorded {
        self.layer_norm_with(module, x, eps, true)
    }

    /// One that has a bias only if it is `biased`.
    pub fn layer_norm_with(&mut self, module: &str, x: Value, eps: f32, biased: bool) -> Recorded {
        let norm = self.norm(module, x.width, eps)?;
        let bias = biased.then(|| self.vector(&format!("{module}.bias"), x.width)).transpose()?;
        Ok(self.plan.layer_norm(x, norm, bias))
    }

    /// Normalizes each of `groups` parts of `x` by itself, with a weight for every column.
    pub fn group_norm(&mut self, module: &str, x: Value, groups: usize, eps: f32) -> Recorded {
        if groups == 1 {
            return self.rms_norm(module, x, eps);
        }
        let unweighted = self.bare_norm(x.width / groups, eps);
        let h = self.plan.rms_norm(x, unweighted);
        let weight = self.vector(&format!("{module}.weight"), x.width)?;
        Ok(self.plan.multiply(h, weight))
    }

    pub fn vector(&mut self, name: &str, len: usize) -> Recorded {
        Ok(self.plan.vector(self.numbers(name, len)?))
    }

    pub fn embedding(&mut self, module: &str, rows: usize, cols: usize) -> Recorded<Weight> {
        Ok(self.plan.matrix(self.load_table(module, rows, cols)?))
    }

    pub fn load_table(&self, module: &str, rows: usize, cols: usize) -> Recorded<Matrix> {
        self.weights.embedding(&self.path(module), rows, cols)
    }

    /// A small table of floats, row after row.
    pub fn table_numbers(&self, module: &str, rows: usize, cols: usize) -> Recorded<Vec<f32>> {
        let table = self.weights.float_router(&self.path(module), rows, cols)?;
        let Layout::Dense(dtype) = table.layout else {
            return Err(Error::Weights(format!("`{module}` is quantized, but must be floats")));
        };
        Ok(dtype.decode(&table.read()?).into_iter().map(|number| number as f32).collect())
    }

    /// Loads a projection from `x` to `outputs` columns, and applies it.
    pub fn linear(&mut self, module: &str, x: Value, outputs: usize, biased: bool) -> Recorded {
        let [out] = self.project(x, [self.load(module, x, outputs, biased)?]);
        Ok(out)
    }

    /// A projection from `input` to `outputs` columns.
    pub fn load(&self, module: &str, input: Value, outputs: usize, biased: bool) -> Recorded<Projection> {
        self.projection(module, [input.width, outputs], biased)
    }

    /// A projection from so many `inputs`, which may be applied more than once.
    pub fn layer(&mut self, module: &str, widths: [usize; 2], biased: bool) -> Recorded<LinearLayer> {
        Ok(self.plan.layer(self.projection(module, widths, biased)?, 1.0))
    }

    /// The same before it joins the plan.
    pub fn projection(&self, module: &str, [inputs, outputs]: [usize; 2], biased: bool) -> Recorded<Projection> {
        self.weights.projection(&self.path(module), outputs, inputs, biased)
    }

    /// Likewise, with no bias, for one whose few outputs choose or weigh.
    pub fn router(&self, module: &str, [inputs, outputs]: [usize; 2]) -> Recorded<Projection> {
        Ok(Projection::new(self.weights.router(&self.path(module), outputs, inputs)?, None))
    }

    /// The parts of a fused projection, whose outputs are `runs` runs of parts of these widths.
    pub fn load_split<const N: usize>(
        &self,
        module: &str,
        input: Value,
        (runs, widths): (usize, [usize; N]),
        biased: bool,
    ) -> Recorded<[Projection; N]> {
        let whole = self.load(module, input, runs * widths.iter().sum::<usize>(), biased)?;
        Ok(std::array::from_fn(|part| select_rows(&whole, &of_part(runs, &widths, part))))
    }

    /// A projection to a logit for each of `experts`.
    pub fn load_router(&self, module: &str, input: Value, experts: usize) -> Recorded<Projection> {
        self.router(module, [input.width, experts])
    }

    /// Likewise, for one that is not to be quantized.
    pub fn load_float_router(&self, module: &str, input: Value, experts: usize) -> Recorded<Projection> {
        let matrix = self.weights.float_router(&self.path(module), experts, input.width)?;
        Ok(Projection::new(matrix, None))
    }

    /// Applies each of `projections` to `x`, in as few matmuls as their formats allow.
    pub fn project<const N: usize>(&mut self, x: Value, projections: [Projection; N]) -> [Value; N] {
        let layers = projections.map(|projection| self.plan.layer(projection, 1.0));
        self.plan.project(x, layers)
    }

    /// `scale * projection(x)`. The factor costs nothing, since it joins the matmul's own.
    pub fn project_scaled(&mut self, x: Value, projection: Projection, scale: f32) -> Value {
        let layer = self.plan.layer(projection, scale);
        let [out] = self.plan.project(x, [layer]);
        out
    }

    pub fn numbers(&self, name: &str, len: usize) -> Recorded<Vec<f32>> {
        self.weights.vector(&self.path(name), len)
    }

    /// Those of a small tensor with two axes.
    pub fn grid(&self, name: &str, rows: usize, cols: usize) -> Recorded<Vec<f32>> {
        self.weights.grid(&self.path(name), rows, cols)
    }

    /// As `[channel][tap]`, from the oldest tap.
    pub fn convolution(&self, module: &str, channels: usize, taps: usize) -> Recorded<Vec<f32>> {
        self.weights.convolution(&self.path(module), channels, taps)
    }

    /// An empty name stands for the layer itself.
    pub(super) fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix).trim_end_matches('.').into()
    }
}

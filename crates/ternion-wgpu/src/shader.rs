//! The text of a shader: a file of `shaders/`, expanded for one variant, after declarations made from its launch.
//!
//! A line that starts with `#` is a Jinja statement. A setting with a name in capitals is also a WGSL constant.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, UndefinedBehavior, Value};
use ternion_plan::{DType, Error, Result};

macro_rules! files {
    ($($name:literal)*) => {
        &[$(($name, include_str!(concat!("../shaders/", $name, ".wgsl")))),*]
    };
}

pub const FILES: &[(&str, &str)] = files!(
    "add_gumbel" "argmax" "basis" "buffer" "cache" "chunk_input" "column_parts" "column_totals" "continuing" "convolution"
    "draw" "elementwise" "embed" "gemm" "gemv" "group_pairs" "input" "input_place" "int8" "join_attention" "log_prob"
    "logits" "mask" "matrix_attention" "norm" "numbers" "penalize" "plain_attention" "prelude" "prepare_input"
    "product" "quantize" "read_all" "rope" "rope_append" "rotations" "route" "routing" "sample" "scan" "select" "spans"
    "split_attention" "stage" "team_totals" "teams" "tiled_attention" "weights"
);

/// How a shader sees a buffer, and so which functions `prelude.wgsl` gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum View {
    /// Numbers, through `NAME_at` and `NAME_set`. Those of `F32` and `U32` are also a plain array.
    Numbers(DType),
    /// `F32` rows that are a whole number of quads, through `NAME_quad`.
    Quads,
    /// An array of this type.
    Array(&'static str),
    /// A packed matrix, as `vec4u`. It is the only view that may be read-only.
    Weights,
}

/// A field of `args`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    pub name: &'static str,
    pub kind: &'static str,
    /// Its value, if the pipeline is made for that alone.
    pub fixed: Option<u32>,
}

/// All that a pipeline depends on. Shapes are mostly left to the arguments, so that models need few pipelines.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shader {
    pub file: &'static str,
    pub settings: BTreeMap<&'static str, Value>,
    pub buffers: Vec<(&'static str, View)>,
    pub args: Vec<Field>,
}

impl Shader {
    /// Whether its weights are bound as if they could be written, which keeps their loads where the source has them.
    pub fn pins_loads(&self) -> bool {
        self.settings.get("pins_loads").is_some_and(Value::is_true)
    }

    pub fn text(&self) -> Result<String> {
        static TEMPLATES: LazyLock<Result<Environment<'static>, minijinja::Error>> = LazyLock::new(|| {
            let mut templates = Environment::new();
            templates.set_syntax(SyntaxConfig::builder().line_statement_prefix("#").build()?);
            templates.set_undefined_behavior(UndefinedBehavior::SemiStrict);
            FILES.iter().try_for_each(|(name, text)| templates.add_template(name, text))?;
            Ok(templates)
        });
        let pair = |name: &str, kind: &str, element: &str| Value::from_iter([name, kind, element]);
        let buffers = self.buffers.iter().map(|&(name, view)| match view {
            View::Numbers(dtype) => pair(name, "numbers", &dtype.to_string()),
            View::Quads => pair(name, "quads", "vec4f"),
            View::Array(element) => pair(name, "array", element),
            View::Weights => pair(name, "weights", "vec4u"),
        });
        let field = |it: &Field| Value::from_iter([it.name.into(), it.kind.into(), Value::from(it.fixed)]);
        let constants = self.settings.iter().filter(|(name, _)| name.starts_with(char::is_uppercase));
        let mut context = self.settings.clone();
        context.extend([
            ("file", Value::from(self.file)),
            ("buffers", Value::from_iter(buffers)),
            ("args", Value::from_iter(self.args.iter().map(field))),
            ("constants", Value::from_iter(constants.map(|(&name, it)| Value::from_iter([name.into(), it.clone()])))),
        ]);
        let failure = |why: &minijinja::Error| Error::Device(format!("cannot expand the shader {}: {why}", self.file));
        let prelude = TEMPLATES.as_ref().map_err(failure)?.get_template("prelude");
        prelude.and_then(|prelude| prelude.render(Value::from(context))).map_err(|why| failure(&why))
    }
}

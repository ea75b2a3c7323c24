//! `modules.json`, and the folder of each module that it lists.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use ternion_plan::{Activation, Layout, Matrix, Pooling, Projection};

use super::{Head, Pipeline, Step, Task};
use crate::folder::read_header;
use crate::json::Object;
use crate::tensor::Tensor;
use crate::{Error, Result, file};

/// The list of a model's modules, of which the first is the network.
pub const MODULES: &str = "modules.json";
const MAX_MODULES: usize = 64;
const MAX_WIDTH: usize = 1 << 17;

/// Each pooling's name, and the flag that older files have for it. Several are joined in this order.
const POOLINGS: [(Pooling, &str, &str); 6] = [
    (Pooling::First, "cls", "pooling_mode_cls_token"),
    (Pooling::Max, "max", "pooling_mode_max_tokens"),
    (Pooling::Mean, "mean", "pooling_mode_mean_tokens"),
    (Pooling::RootMean, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Pooling::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Pooling::Last, "lasttoken", "pooling_mode_lasttoken"),
];

struct Module {
    /// The last word of its class, since the packages before that have changed.
    kind: String,
    folder: String,
}

fn list(folder: &Path) -> Result<Vec<Module>> {
    let path = folder.join(MODULES);
    if !file::is_listed(&path) {
        return Ok(Vec::new());
    }
    let json: Value = serde_json::from_str(&file::read_text(&path)?)
        .map_err(|cause| Error::file(&path, format_args!("this is not valid JSON: {cause}")))?;
    let module = |entry: &Value| {
        let folder = entry["path"].as_str().filter(|folder| folder.is_empty() || file::stays_inside(folder))?;
        Some(Module { kind: entry["type"].as_str()?.rsplit('.').next()?.into(), folder: folder.into() })
    };
    let modules =
        json.as_array().filter(|all| all.len() <= MAX_MODULES).and_then(|all| all.iter().map(module).collect());
    modules.ok_or_else(|| {
        let problem =
            format!("this must list up to {MAX_MODULES} modules, each with a `type` and a `path` inside the folder");
        Error::file(&path, problem)
    })
}

/// The files that the modules of `folder` need, as paths within it.
pub fn files_of_modules(folder: &Path) -> Result<Vec<String>> {
    let files = |Module { kind, folder }| {
        let names: &[&str] = match &*kind {
            "Pooling" | "LogitScore" => &[file::CONFIG],
            "Dense" | "LayerNorm" => &[file::CONFIG, file::WEIGHTS],
            _ => &[],
        };
        names.iter().map(move |name| format!("{folder}/{name}").trim_start_matches('/').into())
    };
    Ok(list(folder)?.into_iter().flat_map(files).collect())
}

/// `None` if no module follows the network.
pub fn read(folder: &Path, hidden_size: usize) -> Result<Option<Pipeline>> {
    let mut pipeline: Option<Pipeline> = None;
    let mut width = hidden_size;
    for (index, module) in list(folder)?.into_iter().enumerate() {
        let own = folder.join(&module.folder);
        let config = || Object::read(&own.join(file::CONFIG));
        match (&*module.kind, pipeline.as_mut().map(|pipeline| &mut pipeline.head)) {
            ("Transformer", _) if index == 0 && module.folder.is_empty() => {}
            ("Dropout", _) => {}
            ("LogitScore", None) => pipeline = Some(verdict(&config()?)?),
            ("Pooling", None) => {
                let config = config()?;
                let poolings = poolings(&config)?;
                width *= poolings.len();
                let pools_prompt = config.flag("include_prompt")?.unwrap_or(true);
                let head = Head::Pooled { poolings, steps: Vec::new() };
                pipeline = Some(Pipeline { pools_prompt, ..Pipeline::new(Task::Embed, head) });
            }
            ("Dense", Some(Head::Pooled { steps, .. })) => steps.push(dense(&own, &config()?, &mut width)?),
            ("LayerNorm", Some(Head::Pooled { steps, .. })) => {
                let weights = ModuleWeights::open(&own)?;
                steps.push(Step::LayerNorm([
                    weights.vector("norm.weight", width)?,
                    weights.vector("norm.bias", width)?,
                ]));
            }
            ("Normalize", Some(Head::Pooled { steps, .. })) => steps.push(Step::Normalize),
            (kind, _) => {
                let problem = format!(
                    "module {index} is `{kind:.100}`, which is not supported there; the network must be in the folder \
                     itself, and be followed by `LogitScore`, or by `Pooling` and any `Dense`, `LayerNorm` and `Normalize`"
                );
                return Err(Error::file(&folder.join(MODULES), problem));
            }
        }
    }
    Ok(pipeline)
}

fn poolings(config: &Object) -> Result<Vec<Pooling>> {
    let named = |name: &Value| POOLINGS.iter().find(|(_, known, _)| name == known).map(|&(pooling, ..)| pooling);
    let expected = format!("one or more of {}", POOLINGS.map(|(_, name, _)| name).join(", "));
    let stated = config.typed("pooling_mode", expected, |value| match value.as_array() {
        Some(names) if (1..=POOLINGS.len()).contains(&names.len()) => names.iter().map(named).collect(),
        Some(_) | None => Some(vec![named(value)?]),
    })?;
    let mut flagged = Vec::new();
    for (pooling, _, flag) in POOLINGS {
        flagged.extend(config.is_set(flag)?.then_some(pooling));
    }
    Ok(stated.unwrap_or(if flagged.is_empty() { vec![Pooling::Mean] } else { flagged }))
}

fn verdict(config: &Object) -> Result<Pipeline> {
    let id = |key| Ok::<_, Error>(config.integer(key, 0..=u32::MAX as usize)?.map(|id| id as u32));
    let yes = id("true_token_id")?.ok_or_else(|| config.missing("true_token_id"))?;
    Ok(Pipeline::new(Task::Rerank, Head::Verdict(Some(id("false_token_id")?.into_iter().chain([yes]).collect()))))
}

/// `width` is that of its input, and becomes that of its result.
fn dense(folder: &Path, config: &Object, width: &mut usize) -> Result<Step> {
    config.integer("in_features", *width..=*width)?;
    config.typed("module_input_name", "`sentence_embedding`", |name| (name == "sentence_embedding").then_some(()))?;
    let shape = [config.size("out_features", MAX_WIDTH)?, *width];
    let activation =
        config.typed("activation_function", "Identity, Tanh, Sigmoid, GELU or SiLU", |class| {
            match class.as_str()?.rsplit('.').next()? {
                "Identity" => Some(None),
                "Tanh" => Some(Some(Activation::Tanh)),
                "Sigmoid" => Some(Some(Activation::Sigmoid)),
                "GELU" => Some(Some(Activation::Gelu)),
                "SiLU" => Some(Some(Activation::Silu)),
                _ => None,
            }
        })?;
    let weights = ModuleWeights::open(folder)?;
    let residual =
        || (shape[0] != shape[1]).then(|| weights.projection("residual", shape, false).map(Box::new)).transpose();
    *width = shape[0];
    Ok(Step::Dense {
        projection: Box::new(weights.projection("linear", shape, config.flag("bias")?.unwrap_or(true))?),
        activation: activation.unwrap_or(Some(Activation::Tanh)),
        residual: config.is_set("use_residual")?.then(residual).transpose()?,
    })
}

struct ModuleWeights<'a> {
    folder: &'a Path,
    tensors: HashMap<String, Arc<Tensor>>,
}

impl<'a> ModuleWeights<'a> {
    fn open(folder: &'a Path) -> Result<Self> {
        let path = folder.join(file::WEIGHTS);
        match crate::shards::other_weights(folder).filter(|_| !file::is_listed(&path)) {
            Some(explanation) => Err(explanation),
            None => Ok(Self { folder, tensors: read_header(&path)? }),
        }
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<&Arc<Tensor>> {
        let missing = || Error::file(self.folder, format_args!("tensor `{name}` is missing"));
        let tensor = self.tensors.get(name).ok_or_else(missing)?;
        tensor.expect_shape(shape).map(|()| tensor)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.tensor(name, &[len])?.read_floats()
    }

    fn projection(&self, module: &str, [rows, cols]: [usize; 2], biased: bool) -> Result<Projection> {
        let tensor = self.tensor(&format!("{module}.weight"), &[rows, cols])?;
        let matrix = Matrix::new(rows, cols, Layout::Dense(tensor.expect_float()?), tensor.clone());
        let bias = biased.then(|| self.vector(&format!("{module}.bias"), rows)).transpose()?;
        Ok(Projection::new(matrix, bias))
    }
}

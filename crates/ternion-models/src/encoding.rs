//! Models that embed or rank texts: which checkpoints are such, and the plan from their tokens to their result.

use std::path::Path;

use ternion_formats::gguf::TensorMap;
use ternion_formats::json::Object;
use ternion_formats::pipeline::{Head, Layout, Pipeline, Step, Task};
use ternion_formats::{Result, Weights, file};
use ternion_plan::{Builder, Error, Plan, Pooling, Value, WeightSource};

use crate::ModelConfig;
use crate::config::values::Size;
use crate::gguf::Metadata;
use crate::layers::{Net, Recorded};

/// GGUF's names for the dense layers after the pooling.
const DENSE_LAYERS: [&str; 2] = ["dense_2", "dense_3"];
const TOO_MANY_LABELS: &str = "so this model classifies texts, which is not supported; a reranker has one or two";

fn pooled(pooling: Pooling) -> Pipeline {
    Pipeline::new(Task::Embed, Head::Pooled { poolings: vec![pooling], steps: Vec::new() })
}

/// With no modules listed, a folder is taken as sentence-transformers takes it, but a chat model stays one.
pub fn of_folder(folder: &Path, json: &Object, config: &ModelConfig) -> Result<Option<Pipeline>> {
    let classifies =
        json.strings("architectures")?.iter().flatten().any(|it| it.ends_with("ForSequenceClassification"));
    let form = config.family.reranker.filter(|_| is_named_reranker(folder, json));
    let usual = match form {
        _ if classifies => Some(Pipeline::new(Task::Rerank, Head::Classifier(labels(json)?))),
        Some(_) => Some(Pipeline::new(Task::Rerank, Head::Verdict(None))),
        None => config.network.is_two_way().then(|| pooled(Pooling::Mean)),
    };
    let usual = usual.map(|pipeline| form.into_iter().fold(pipeline, with_form));
    Pipeline::read(folder, config.hidden_size(), usual)
}

fn with_form(pipeline: Pipeline, [form, instruction]: [&str; 2]) -> Pipeline {
    let form = form.replace(instruction, "{prompt}");
    Pipeline { layout: Layout::Form(form), default_prompt: instruction.into(), ..pipeline }
}

/// Nothing but a name tells such a reranker from the chat model that it was trained from.
fn is_named_reranker(folder: &Path, json: &Object) -> bool {
    // In the hub's cache, a model's folder is `models--owner--name/snapshots/COMMIT`.
    let folder = folder.canonicalize().unwrap_or_else(|_| folder.into());
    let is_snapshot = folder.parent().is_some_and(|parent| parent.ends_with("snapshots"));
    let name = folder.ancestors().nth(if is_snapshot { 2 } else { 0 }).and_then(Path::file_name).unwrap_or_default();
    let card = file::read_text(&folder.join("README.md")).unwrap_or_default();
    let title = card.lines().find(|line| line.starts_with("# "));
    let origin = json.get("_name_or_path").and_then(|origin| origin.as_str());
    [name.to_str(), title, origin].into_iter().flatten().any(|name| name.to_lowercase().contains("rerank"))
}

fn labels(json: &Object) -> Result<usize> {
    let (key, count) = match json.object("id2label")? {
        Some(labels) => ("id2label", labels.keys().count()),
        None => ("num_labels", json.integer("num_labels", 1..=usize::MAX)?.unwrap_or(2)),
    };
    if (1..=2).contains(&count) {
        Ok(count)
    } else {
        Err(json.error(key, format_args!("has {count} labels, {TOO_MANY_LABELS}")))
    }
}

/// Tells `tensors` of the modules that it then has, or has no use for.
pub fn of_gguf(file: &Metadata<'_>, config: &ModelConfig, tensors: &mut TensorMap) -> Result<Option<Pipeline>> {
    let pipeline = match (file.rows("cls.output"), file.get::<Size<4>>("pooling_type")?.map(|kind| kind.0)) {
        (Some(labels), _) => classifier_of_gguf(file, config, labels)?,
        (None, Some(1)) => pooled(Pooling::Mean),
        (None, Some(2)) => pooled(Pooling::First),
        (None, Some(3)) => pooled(Pooling::Last),
        (None, Some(_)) => {
            return Err(file
                .entries
                .error(&file.key("pooling_type"), "is that of a reranker, but tensor `cls.output` is missing"));
        }
        (None, None) if config.network.is_two_way() => pooled(Pooling::Mean),
        (None, None) => return Ok(None),
    };
    tensors.outer.extend(DENSE_LAYERS.map(|name| (name.into(), name)));
    tensors.spare.push("output.".into());
    Ok(Some(pipeline))
}

fn classifier_of_gguf(file: &Metadata<'_>, config: &ModelConfig, labels: usize) -> Result<Pipeline> {
    let key = file.key("classifier.output_labels");
    if !(1..=2).contains(&labels) {
        return Err(file.entries.error(&key, format_args!("has {labels} labels, {TOO_MANY_LABELS}")));
    }
    let match_is_first = file.entries.strings(&key)?.is_some_and(|names| names == ["yes", "no"]);
    let pipeline = Pipeline { match_is_first, ..Pipeline::new(Task::Rerank, Head::Classifier(labels)) };
    Ok(match (file.entries.string("tokenizer.chat_template.rerank")?, config.family.reranker) {
        (Some(form), Some([_, instruction])) => with_form(pipeline, [form, instruction]),
        (Some(form), None) => Pipeline { layout: Layout::Form(form.into()), ..pipeline },
        (None, _) => pipeline,
    })
}

/// The name and the width of each that a file has.
pub fn dense_layers(file: &Metadata<'_>) -> Vec<(&'static str, usize)> {
    DENSE_LAYERS.into_iter().filter_map(|name| Some((name, file.rows(name)?))).collect()
}

/// GGUF does not say whether vectors are normalized, and the programs that it is made for do so.
pub fn with_dense_layers(
    mut pipeline: Pipeline,
    layers: Vec<(&str, usize)>,
    config: &ModelConfig,
    weights: &dyn Weights,
) -> Result<Pipeline> {
    if let Head::Pooled { steps, .. } = &mut pipeline.head {
        let mut width = config.hidden_size();
        for (name, rows) in layers {
            let projection = Box::new(weights.projection(name, rows, std::mem::replace(&mut width, rows), false)?);
            steps.push(Step::Dense { projection, activation: None, residual: None });
        }
        steps.push(Step::Normalize);
    }
    Ok(pipeline)
}

/// Records the pass to a vector for each sequence, or to its one or two logits. `token_id` finds a token by its spelling.
pub fn record_encoder(
    config: &ModelConfig,
    pipeline: &Pipeline,
    weights: &dyn WeightSource,
    token_id: &dyn Fn(&str) -> Option<u32>,
) -> ternion_plan::Result<Plan> {
    let mut net = Net::new(Builder::for_encoder(), weights, config.tied_head);
    net.gives_states = true;
    net.horizons = config.network.is_two_way().then(|| net.plan.horizons());
    let states = config.network.forward(&mut net)?;
    net.leave_layers();
    let result = match &pipeline.head {
        Head::Pooled { poolings, steps } => {
            let mut x = net.plan.pool(poolings[0], states);
            for &pooling in &poolings[1..] {
                let next = net.plan.pool(pooling, states);
                x = net.plan.join(x, next, 1);
            }
            steps.iter().try_fold(x, |x, step| record_step(&mut net, step, x))?
        }
        &Head::Classifier(labels) => config.network.classify(&mut net, states, labels)?,
        Head::Verdict(tokens) => {
            let tokens = tokens.clone().or_else(|| ["no", "yes"].into_iter().map(token_id).collect());
            let tokens = tokens.filter(|all| all.iter().all(|&token| (token as usize) < config.vocab_size));
            let tokens =
                tokens.ok_or_else(|| Error::Weights("this reranker has no tokens for `yes` and `no`".into()))?;
            let last = net.plan.pool(Pooling::Last, states);
            config.network.decoder().logits_of(&mut net, &tokens, last)?
        }
    };
    if pipeline.task == Task::Rerank && result.width > 2 {
        return Err(Error::Weights(format!("its modules give {} numbers, {TOO_MANY_LABELS}", result.width)));
    }
    Ok(net.plan.finish_pooled(result))
}

fn record_step(net: &mut Net<'_>, step: &Step, x: Value) -> Recorded {
    let width = match step {
        Step::Dense { projection, .. } => projection.matrix.cols,
        Step::LayerNorm([weight, _]) => weight.len(),
        Step::Normalize => x.width,
    };
    if width != x.width {
        return Err(Error::Weights(format!("a module takes vectors of {width} numbers, but is given {}", x.width)));
    }
    Ok(match step.clone() {
        Step::Dense { projection, activation, residual } => {
            let residual = residual.map(|own| own.map_or(x, |projection| net.project_scaled(x, *projection, 1.0)));
            let h = net.project_scaled(x, *projection, 1.0);
            let h = activation.map_or(h, |activation| net.plan.activate(activation, h));
            residual.map_or(h, |residual| net.plan.add(residual, h))
        }
        Step::LayerNorm([weight, bias]) => {
            let (norm, bias) = (net.plan.norm(weight, 1e-5), net.plan.vector(bias));
            net.plan.layer_norm(x, norm, Some(bias))
        }
        Step::Normalize => {
            // The root mean square of a unit vector is one over the root of its width.
            let norm = net.plan.norm(vec![(width as f32).sqrt().recip(); width], 1e-30);
            net.plan.rms_norm(x, norm)
        }
    })
}

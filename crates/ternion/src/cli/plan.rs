//! `ternion plan`

use std::io::{self, Write};
use std::path::Path;

use serde_json::json;
use ternion_engine::{LoweredStage, Memory, Model, Portion, USEFUL_CONTEXT, Workload, megabytes};
use ternion_plan::Lowered;

use super::options::{LoadOptions, Opened, WeightOptions};
use super::{Failure, Outcome};
use crate::load::Drafter;
use crate::load::spread::describe;
use crate::load::tower::PlannedTower;
use crate::{Device, ErrorKind, ModelBuilder};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    weights: WeightOptions,
    /// Print one JSON object, with every step
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadOptions,
}

pub fn run(args: Args, out: &mut impl Write) -> Outcome {
    let mut builder = args.weights.builder(&args.load);
    let may_be_on_hub = args.weights.name().contains('/') && !Path::new(args.weights.name()).exists();
    let room = may_be_on_hub.then(tempfile::tempdir).transpose();
    let room = room.map_err(|why| Failure::Failed(format!("cannot make a temporary folder: {why}")))?;
    builder.outline_room = room.as_ref().map(|room| room.path().into());
    let backend = builder.open_device()?;
    let Opened { config, mut weights, pipeline, mut draft, tower } = args.weights.open(&mut builder, &*backend)?;
    weights.outline();
    draft.iter_mut().for_each(Drafter::outline);
    let device = Device::of(&*backend);
    let mut verdict = Ok(());
    let mut planned_tower = None;
    let (programs, context, portions) = if let Some(pipeline) = &pipeline {
        // Which tokens a reranker compares changes neither its memory nor its kernels.
        let blueprint = builder.encoder_blueprint(&config, pipeline, &*weights, &|_| Some(0), &*backend)?;
        let layers = config.layers();
        (
            blueprint.programs,
            blueprint.context,
            vec![Portion {
                device: device.0.clone(),
                layers,
                expert_layers: 0,
                memory: blueprint.memory,
                streams_from: None,
            }],
        )
    } else {
        let plan = |builder: &ModelBuilder| {
            builder.plan(&config, &*weights, (draft.as_ref(), tower.as_ref()), &*backend, Workload::Batch(1))
        };
        let planned = match plan(&builder) {
            // What it would take is shown all the same.
            Err(refusal) if refusal.kind() == ErrorKind::OutOfMemory => {
                builder.assumes_room = true;
                builder.context = builder.context.or(Some(USEFUL_CONTEXT.min(config.context)));
                let Ok(planned) = plan(&builder) else { return Err(refusal.into()) };
                verdict = Err(refusal.into());
                planned
            }
            planned => planned?,
        };
        planned_tower = planned.tower;
        let blueprint = planned.blueprint;
        (blueprint.programs, blueprint.context, blueprint.portions)
    };
    let sum = |part: fn(&Memory) -> u64| portions.iter().map(|portion| part(&portion.memory)).sum::<u64>();
    if args.json {
        let step = |(device, step): (usize, &Lowered)| {
            let device = portions[device].device.to_string();
            json!({"op": step.op.to_string(), "kernel": step.kernel, "fallback_of": step.fallback_of, "device": device})
        };
        let portion = |it: &Portion| {
            json!({
                "device": it.device.to_string(),
                "layers": it.layers,
                "expert_layers": it.expert_layers,
                "memory_bytes": it.memory.total(),
                "streams_from_tokens": it.streams_from,
            })
        };
        let program = |lowered: &LoweredStage| {
            let (stage, rows) = names(lowered);
            json!({"stage": stage, "rows": rows, "steps": lowered.placed_steps().map(step).collect::<Vec<_>>()})
        };
        let mut result = json!({
            "device": device.to_string(),
            "context": context,
            "memory_bytes": sum(Memory::total),
            "weight_bytes": sum(|memory| memory.weights),
            "cache_bytes": sum(|memory| memory.cache),
            "state_bytes": sum(|memory| memory.states),
            "placement": portions.iter().map(portion).collect::<Vec<_>>(),
            "programs": programs.iter().map(program).collect::<Vec<_>>(),
        });
        if let Some(Ok(PlannedTower { device, bytes, spec, .. })) = &planned_tower {
            result["vision_tower"] = json!({"device": device.to_string(), "memory_bytes": bytes, "view_tokens": spec.processor.most_cells()});
        }
        writeln!(out, "{result}")?;
        return verdict;
    }
    let is_spread = portions.len() > 1;
    for portion in &portions {
        let heading = if is_spread { describe(portion) } else { portion.device.to_string() };
        writeln!(out, "device  {heading} ({})", portion.device.name)?;
        if portion.memory.total() > 0 {
            writeln!(out, "memory  {}: {}", megabytes(portion.memory.total()), uses(portion.memory, context))?;
        }
    }
    match &planned_tower {
        Some(Ok(PlannedTower { device, bytes, spec, .. })) => {
            let (size, tokens) = (megabytes(*bytes), spec.processor.most_cells());
            writeln!(out, "images  {size} more on {device} from the first one on, for views of up to {tokens} tokens")?;
        }
        Some(Err(why)) => writeln!(out, "images  none: {why}")?,
        None => {}
    }
    for lowered in &programs {
        let (stage, rows) = names(lowered);
        writeln!(out, "\n{stage}, rows: {rows}")?;
        let placed = |(device, step): (usize, _)| {
            if is_spread { format!("{:9} {}", portions[device].device, line(step)) } else { line(step) }
        };
        write_folded(out, &lowered.placed_steps().map(placed).collect::<Vec<_>>(), 2)?;
    }
    verdict
}

/// What the memory goes to, leaving out what the model lacks.
fn uses(memory: Memory, context: usize) -> String {
    let uses = [
        (memory.weights, "of weights"),
        (memory.cache, &format!("of cache for {context} tokens")),
        (memory.states, "of recurrent state"),
        (memory.working, "to work in"),
    ];
    let present = uses.iter().filter(|(bytes, _)| *bytes > 0);
    present.map(|(bytes, purpose)| format!("{} {purpose}", megabytes(*bytes))).collect::<Vec<_>>().join(", ")
}

fn names(lowered: &LoweredStage) -> (String, String) {
    let model = if lowered.model == Model::Draft {
        "draft "
    } else if lowered.streaming.is_some() {
        "streamed "
    } else {
        ""
    };
    (format!("{model}{:?}", lowered.stage).to_lowercase(), format!("{:?}", lowered.class).to_lowercase())
}

fn line(step: &Lowered) -> String {
    let fallback = step.fallback_of.map(|op| format!("  (fallback of {op})")).unwrap_or_default();
    format!("{:28} {}{fallback}", step.kernel, step.op)
}

/// Writes a run of lines that repeats, as layers do, only once. A hybrid model has such runs within a run.
fn write_folded(out: &mut impl Write, mut lines: &[String], indent: usize) -> io::Result<()> {
    while let Some(first) = lines.first() {
        let repeats = |length: usize| lines.chunks(length).take_while(|run| *run == &lines[..length]).count();
        let runs = (1..=lines.len() / 2).map(|length| (length, repeats(length))).filter(|&(_, times)| times > 1);
        let Some((length, times)) = runs.rev().max_by_key(|(length, times)| length * (times - 1)) else {
            writeln!(out, "{:indent$}{first}", "")?;
            lines = &lines[1..];
            continue;
        };
        writeln!(out, "{:indent$}{times} times:", "")?;
        write_folded(out, &lines[..length], indent + 2)?;
        lines = &lines[length * times..];
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_are_folded_within_a_long_period() {
        let period = ["mn".repeat(60), "an".into(), "mn".repeat(4)].concat();
        let lines: Vec<String> = format!("e{}h", period.repeat(3)).chars().map(String::from).collect();
        let mut out = Vec::new();
        write_folded(&mut out, &lines, 0).unwrap();
        let expected = "e\n3 times:\n  60 times:\n    m\n    n\n  a\n  4 times:\n    n\n    m\n  n\nh\n";
        assert_eq!(String::from_utf8(out).unwrap(), expected);
    }
}

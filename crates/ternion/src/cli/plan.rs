//! `ternion plan`

use std::io::Write;

use serde_json::json;
use ternion_engine::{Blueprint, Routine, megabytes};
use ternion_plan::Lowered;

use super::Outcome;
use super::options::{LoadOptions, WeightOptions};
use crate::Device;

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
    let backend = builder.open_device()?;
    let (config, weights) = args.weights.open(&mut builder)?;
    let Blueprint { routines, context, memory, .. } = builder.blueprint(&config, &*weights, &*backend, 1)?;
    let device = Device(backend.info().clone());
    if args.json {
        let step = |s: &Lowered| json!({"op": s.op.to_string(), "kernel": s.kernel, "fallback_of": s.fallback_of});
        let program = |routine: &Routine| {
            let (stage, rows) = names(routine);
            json!({"stage": stage, "rows": rows, "steps": routine.steps.iter().map(step).collect::<Vec<_>>()})
        };
        let result = json!({
            "device": device.to_string(),
            "context": context,
            "memory_bytes": memory.total(),
            "weight_bytes": memory.weights,
            "cache_bytes": memory.cache,
            "programs": routines.iter().map(program).collect::<Vec<_>>(),
        });
        return Ok(writeln!(out, "{result}")?);
    }
    let [total, weights, cache, working] =
        [memory.total(), memory.weights, memory.cache, memory.working].map(megabytes);
    writeln!(out, "device  {device} ({})", device.name())?;
    writeln!(
        out,
        "memory  {total}: {weights} of weights, {cache} of cache for {context} tokens, {working} to work in"
    )?;
    for routine in &routines {
        let (stage, rows) = names(routine);
        writeln!(out, "\n{stage}, rows: {rows}")?;
        write_folded(out, &routine.steps.iter().map(line).collect::<Vec<_>>())?;
    }
    Ok(())
}

fn names(routine: &Routine) -> (String, String) {
    (format!("{:?}", routine.stage).to_lowercase(), format!("{:?}", routine.class).to_lowercase())
}

fn line(step: &Lowered) -> String {
    let fallback = step.fallback_of.map(|op| format!("  (fallback of {op})")).unwrap_or_default();
    format!("{:28} {}{fallback}", step.kernel, step.op)
}

/// Writes a run of lines that repeats, as layers do, only once.
fn write_folded(out: &mut impl Write, mut lines: &[String]) -> Outcome {
    const LONGEST_LAYER: usize = 100;
    while !lines.is_empty() {
        let repeats = |length: usize| lines.chunks(length).take_while(|run| *run == &lines[..length]).count();
        let runs = (1..=LONGEST_LAYER.min(lines.len())).map(|length| (length, repeats(length)));
        let (length, times) = runs.rev().max_by_key(|(length, times)| length * (times - 1)).expect("a line is left");
        if times > 1 {
            writeln!(out, "  {times} times:")?;
        }
        for line in &lines[..length] {
            writeln!(out, "{}{line}", if times > 1 { "    " } else { "  " })?;
        }
        lines = &lines[length * times..];
    }
    Ok(())
}

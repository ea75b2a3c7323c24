//! `ternion verify`

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use indicatif::ProgressBar;
use serde_json::json;
use ternion_plan::verify;

use super::options::DeviceOptions;
use super::{Failure, Outcome, terminal};
use crate::{Device, Error, routing};

#[derive(clap::Args)]
pub struct Args {
    /// Check only this op, or those whose names start so; may be repeated
    #[arg(long = "op", value_name = "NAME", value_delimiter = ',')]
    ops: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: DeviceOptions,
}

pub fn run(args: Args, out: &mut impl Write) -> Outcome {
    let mut cases = verify::table();
    let known: BTreeSet<&str> = cases.iter().map(|case| case.op.name()).collect();
    // A full name picks that op alone, so that `add` does not bring `add_rms_norm`.
    let picks = |asked: &str, name: &str| if known.contains(asked) { name == asked } else { name.starts_with(asked) };
    if let Some(asked) = args.ops.iter().find(|asked| !known.iter().any(|name| picks(asked, name))) {
        return Err(Failure::Usage(format!(
            "`{asked}` is not an op; choose from {}",
            Vec::from_iter(known).join(", ")
        )));
    }
    cases.retain(|case| args.ops.is_empty() || args.ops.iter().any(|asked| picks(asked, case.op.name())));

    let mut backend = routing::resolve(args.target.device, args.target.threads)?;
    verify::anticipate(&mut *backend, &cases).map_err(Error::plan)?;
    let (mut passes, mut failed, mut skipped) = (BTreeMap::<&str, usize>::new(), 0, 0);
    let bar = ProgressBar::new(cases.len() as u64);
    for case in bar.wrap_iter(cases.iter()) {
        let passes = passes.entry(case.op.name()).or_default();
        for (form, outcome) in verify::check(&mut *backend, case) {
            let (count, verdict, why) = match &outcome {
                verify::Outcome::Passed => {
                    *passes += 1;
                    continue;
                }
                verify::Outcome::Skipped => (&mut skipped, "skipped", "the back end has no such kernel"),
                verify::Outcome::Failed(why) => (&mut failed, "FAILED", why.as_str()),
            };
            *count += 1;
            bar.suspend(|| terminal::note(format_args!("{verdict} {} {form} ({}): {why}", case.op.name(), case.label)));
        }
    }
    bar.finish_and_clear();

    let (device, passed) = (Device(backend.info().clone()).to_string(), passes.values().sum::<usize>());
    let report = match args.json {
        true => {
            json!({"device": device, "passed": passed, "failed": failed, "skipped": skipped, "ops": passes}).to_string()
        }
        false => {
            let lines: String = passes.iter().map(|(op, count)| format!("{op:18} {count:4} passed\n")).collect();
            format!("{lines}{device}: {passed} passed, {failed} failed, {skipped} skipped")
        }
    };
    let written = writeln!(out, "{report}");
    if failed > 0 { Err(Failure::Failed(format!("{failed} cases failed on {device}"))) } else { Ok(written?) }
}

//! `ternion verify`

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::Write;
use std::path::PathBuf;

use indicatif::ProgressBar;
use serde_json::json;
use ternion_engine::megabytes;
use ternion_plan::verify;

use super::options::DeviceOptions;
use super::{Failure, Outcome, bug_report, terminal};
use crate::routing::SelfCheck;
use crate::{Device, DeviceChoice, routing};

#[derive(clap::Args)]
pub struct Args {
    /// Check only this op, or those whose names start so; may be repeated
    #[arg(long = "op", value_name = "NAME", value_delimiter = ',')]
    ops: Vec<String>,
    /// Check one small case of each kernel in place of the usual ones
    #[arg(long, conflicts_with = "large")]
    quick: bool,
    /// Check cases of more than 2^24 rows in place of the usual ones; needs about 12 GB
    #[arg(long)]
    large: bool,
    /// Check the kernels of well-known models, at their real sizes, in place of the usual ones; needs about 12 GB
    #[arg(long, conflicts_with_all = ["quick", "large"])]
    model_shapes: bool,
    /// Write a file to attach to a bug report: versions, the quick checks, the bundled model's results and short benchmarks
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "ternion-report.txt")]
    #[arg(conflicts_with_all = ["ops", "quick", "large", "model_shapes", "json"])]
    report: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: DeviceOptions,
}

pub fn run(args: Args, out: &mut impl Write) -> Outcome {
    let [choice] = args.target.device[..] else {
        return Err(Failure::Usage("verify takes one device at a time".into()));
    };
    if let Some(path) = args.report {
        let device = match choice {
            DeviceChoice::Auto => "--device=auto".into(),
            DeviceChoice::Named(kind, index) => format!("--device={kind}:{index}"),
        };
        let threads = args.target.threads.map(|threads| format!("--threads={threads}"));
        return bug_report::write(&path, &Vec::from_iter([device].into_iter().chain(threads)), out);
    }
    let mut cases = match (args.quick, args.large, args.model_shapes) {
        (true, ..) => verify::quick_table().into_iter().chain(verify::quick_shortcuts()).collect(),
        (_, true, _) => verify::large_table(),
        (.., true) => verify::model_table(),
        (false, false, false) => verify::table().into_iter().chain(verify::shortcuts()).collect(),
    };
    let known: BTreeSet<&str> = cases.iter().map(|case| case.name()).collect();
    // A full name picks that op alone, so that `add` does not bring `add_rms_norm`.
    let picks = |asked: &str, name: &str| if known.contains(asked) { name == asked } else { name.starts_with(asked) };
    if let Some(asked) = args.ops.iter().find(|asked| !known.iter().any(|name| picks(asked, name))) {
        return Err(Failure::Usage(format!(
            "`{asked}` is not an op; choose from {}",
            Vec::from_iter(known).join(", ")
        )));
    }
    cases.retain(|case| args.ops.is_empty() || args.ops.iter().any(|asked| picks(asked, case.name())));

    let mut backend = routing::resolve(choice, &ternion_cpu::Threads::new(args.target.threads), SelfCheck::Skip)?;
    // The cases of few rows still reach the kernels that round nothing.
    backend.allow_rounding();
    if let Err(why) = verify::anticipate(&mut *backend, &cases) {
        // Each case then compiles for itself, so that the report shows which of them this touches.
        tracing::info!("{why}");
    }
    let mut ops = BTreeMap::<&str, Tally>::new();
    let bar = ProgressBar::new(cases.len() as u64);
    for case in bar.wrap_iter(cases.iter()) {
        let tally = ops.entry(case.name()).or_default();
        for (form, outcome) in verify::check(&mut *backend, case) {
            let (count, verdict, why) = match &outcome {
                verify::Outcome::Passed => {
                    tally.passed += 1;
                    continue;
                }
                verify::Outcome::Skipped => (&mut tally.skipped, "skipped", "the back end has no such kernel"),
                verify::Outcome::Failed(why) => (&mut tally.failed, "FAILED", why.as_str()),
            };
            *count += 1;
            bar.suspend(|| terminal::note(format_args!("{verdict} {} {form} ({}): {why}", case.name(), case.label)));
        }
    }
    bar.finish_and_clear();

    let report = Report { device: Device::of(&*backend), details: backend.details(), ops };
    let written = if args.json { writeln!(out, "{}", report.json()) } else { write!(out, "{report}") };
    match report.total().failed {
        0 => Ok(written?),
        failed => Err(Failure::Failed(format!("{failed} cases failed on {}", report.device))),
    }
}

#[derive(Clone, Copy, Default)]
struct Tally {
    passed: usize,
    failed: usize,
    skipped: usize,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

struct Report {
    device: Device,
    details: Vec<(&'static str, String)>,
    ops: BTreeMap<&'static str, Tally>,
}

impl Report {
    fn total(&self) -> Tally {
        let sum = |count: fn(&Tally) -> usize| self.ops.values().map(count).sum();
        Tally { passed: sum(|it| it.passed), failed: sum(|it| it.failed), skipped: sum(|it| it.skipped) }
    }

    /// What a bug report needs to know besides the device and the results.
    fn environment(&self) -> impl Iterator<Item = (&'static str, String)> {
        let build = format!("{} on {} {}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH, std::env::consts::OS);
        self.details.iter().cloned().chain([("ternion", build)])
    }

    fn json(&self) -> serde_json::Value {
        let Tally { passed, failed, skipped } = self.total();
        json!({
            "device": self.device.to_string(),
            "device_name": self.device.name(),
            "passed": passed,
            "failed": failed,
            "skipped": skipped,
            "ops": self.ops.iter().map(|(op, tally)| (op, tally.passed)).collect::<BTreeMap<_, _>>(),
            "environment": self.environment().collect::<BTreeMap<_, _>>(),
        })
    }
}

/// Ends with a paragraph to paste into a bug report.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ops.iter().try_for_each(|(op, tally)| writeln!(f, "{op:18} {tally}"))?;
        let device = &self.device;
        writeln!(f, "\ndevice    {device} ({}, {})", device.name(), megabytes(device.memory_bytes()))?;
        self.environment().try_for_each(|(name, detail)| writeln!(f, "{name:9} {detail}"))?;
        let failing: Vec<_> = self.ops.iter().filter(|(_, tally)| tally.failed > 0).map(|(op, _)| *op).collect();
        if !failing.is_empty() {
            writeln!(f, "failing   {}", failing.join(", "))?;
        }
        writeln!(f, "results   {}", self.total())
    }
}

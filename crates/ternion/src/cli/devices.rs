//! `ternion devices`, and `ternion` alone.

use std::io::Write;
use std::path::Path;

use serde_json::json;
use ternion_engine::megabytes;

use super::options::{DEVICE_VARIABLE, devices};
use super::{Failure, Outcome};
use ternion_cpu::Threads;

use crate::routing::SelfCheck;
use crate::{BackendKind, Device, routing};

/// Where a checkout and an archive have it.
pub const BUNDLED_MODEL: &str = "models/story-bitnet";

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, out: &mut impl Write) -> Outcome {
    let mut devices = Vec::new();
    let mut unavailable = Vec::new();
    for &kind in BackendKind::ALL {
        match kind.devices() {
            Ok(found) => devices.extend(found),
            Err(why) => unavailable.push((kind, why.to_string())),
        }
    }
    if args.json {
        let device = |d: &Device| json!({"device": d.to_string(), "name": d.name(), "memory_bytes": d.memory_bytes()});
        let reason = |(kind, why): &(BackendKind, String)| json!({"backend": kind.to_string(), "reason": why});
        let result = json!({
            "devices": devices.iter().map(device).collect::<Vec<_>>(),
            "unavailable": unavailable.iter().map(reason).collect::<Vec<_>>(),
        });
        return Ok(writeln!(out, "{result}")?);
    }
    for device in &devices {
        writeln!(out, "{device:8} {}, {}", device.name(), megabytes(device.memory_bytes()))?;
    }
    Ok(unavailable.iter().try_for_each(|(_, why)| writeln!(out, "{why}"))?)
}

/// Names the device that would be used, and one command that works from here.
pub fn welcome(out: &mut impl Write) -> Outcome {
    let named = std::env::var(DEVICE_VARIABLE).ok().map(|name| devices(&name).map(|all| all[0])).transpose();
    let choice = named.map_err(Failure::Usage)?.unwrap_or_default();
    let device = Device(routing::resolve(choice, &Threads::new(Some(1)), SelfCheck::Skip)?.info().clone());
    let (model, prompt) = match Path::new(BUNDLED_MODEL).is_dir() {
        true => (BUNDLED_MODEL, "Tell me a story about a brave fox."),
        false => ("HuggingFaceTB/SmolLM2-135M-Instruct", "Why is the sky blue?"),
    };
    writeln!(out, "Ternion {} will run on {device} ({}). Try:\n", env!("CARGO_PKG_VERSION"), device.name())?;
    Ok(writeln!(out, "  ternion run {model} \"{prompt}\"\n\n`ternion --help` lists the commands.")?)
}

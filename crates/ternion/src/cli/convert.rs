//! `ternion convert`

use std::io::Write;
use std::ops::ControlFlow;
use std::path::PathBuf;

use indicatif::DecimalBytes;
use serde_json::json;
use ternion_hub::Purpose;
use ternion_models::Conversion;

use super::options::{Width, byte_count};
use super::signals::StopSignals;
use super::{Outcome, runtime, terminal};
use crate::Quantization;
use crate::download::{CHECKS, Reporter};

#[derive(clap::Args)]
pub struct Args {
    /// A folder or a hub name, with float weights in safetensors
    #[arg(short, long)]
    model: String,
    /// The format of the new weights
    #[arg(long, value_name = "FORMAT")]
    quantize: Width,
    /// The folder to write, which must be new or empty
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Split the weights into files of up to this size
    #[arg(long, value_name = "SIZE", value_parser = byte_count, default_value = "5GB")]
    shard_size: u64,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, out: &mut impl Write) -> Outcome {
    Conversion::check_target(&args.output)?;
    let reporter = &mut Reporter::to(terminal::download_bars());
    let source = ternion_hub::locate(Purpose::Convert, CHECKS, &args.model, reporter)?;
    let conversion = Conversion::plan(&source, Quantization::from(args.quantize).bits())?;

    // From here on there is something to clear away, so a signal must not end the process.
    let runtime = runtime::start()?;
    let mut signals = runtime.block_on(async { StopSignals::catch() })?;
    let stop = runtime.spawn(async move { signals.next().await });
    let path = args.output.to_string_lossy();
    let bytes = conversion.bytes();
    let bar = terminal::byte_bar(&path, bytes);
    let written = conversion.write(&args.output, args.shard_size, &mut |bytes| {
        bar.inc(bytes);
        if stop.is_finished() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    bar.finish_and_clear();
    written?;
    Ok(match args.json {
        true => writeln!(out, "{}", json!({"path": path, "weight_bytes": bytes})),
        false => writeln!(out, "wrote {path}, with {} of weights", DecimalBytes(bytes)),
    }?)
}

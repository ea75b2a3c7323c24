//! `ternion score`

use std::io::Write;
use std::path::PathBuf;

use serde_json::json;
use ternion_engine::Limits;

use super::options::{ModelOptions, count_up_to};
use super::{Outcome, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// A folder, a GGUF file, or a hub name such as owner/name or owner/name:Q4_K_M
    #[arg(short, long)]
    model: String,
    /// A file of UTF-8 text; - reads standard input
    #[arg(short, long)]
    file: PathBuf,
    /// The most tokens in a step; 1 uses the decode kernels
    #[arg(long, value_name = "N", default_value_t = Limits::STEP_TOKENS, value_parser = count_up_to(u32::MAX))]
    chunk: usize,
    /// Print one JSON object, with every token's log-probability
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: ModelOptions,
}

pub fn run(args: Args, out: &mut impl Write) -> Outcome {
    let text = terminal::read_text(&args.file)?;
    let mut model = args.load.builder(&args.model).without_shortcut().load()?;
    let bar = terminal::token_bar();
    let score = model.score_followed(&text, args.chunk, |done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    });
    bar.finish_and_clear();
    let score = score?;
    if !args.json {
        return Ok(writeln!(out, "perplexity {:.4} over {} tokens", score.perplexity(), score.tokens.len())?);
    }
    let result = json!({
        "device": model.device().to_string(),
        "tokens": score.tokens,
        "logprobs": score.logprobs,
        "top_tokens": score.top_tokens,
        "perplexity": score.perplexity(),
    });
    Ok(writeln!(out, "{result}")?)
}

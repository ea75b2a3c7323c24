//! `ternion generate`

use std::io::Write;
use std::path::Path;
use std::time::Instant;

use serde_json::json;

use super::options::{LoadOptions, count_up_to, with};
use super::sampling::SamplingOptions;
use super::{Outcome, terminal};
use crate::{FinishReason, Request};

#[derive(clap::Args)]
pub struct Args {
    /// A folder, or a hub name such as owner/name
    #[arg(short, long)]
    model: String,
    /// The prompt; - reads standard input
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// A system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens to generate [default: to a stop token, or the context's end]
    #[arg(short = 'n', long, value_name = "N", value_parser = count_up_to(u32::MAX))]
    max_tokens: Option<usize>,
    /// Print one JSON object at the end, instead of streaming text
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "Sampling (defaults come from the checkpoint)")]
    sampling: SamplingOptions,
    #[command(flatten)]
    load: LoadOptions,
}

impl Args {
    fn request(&self) -> Outcome<Request> {
        let text = if self.prompt == "-" { terminal::read_text(Path::new("-"))? } else { self.prompt.clone() };
        let request = if self.raw { Request::raw(text) } else { Request::chat(text) };
        let request = with(request, self.system.clone(), Request::system);
        self.sampling.apply(with(request, self.max_tokens, Request::max_tokens))
    }
}

pub fn run(args: Args, out: &mut impl Write) -> Outcome {
    let request = args.request()?;
    let mut model = args.load.builder(&args.model).load()?;
    let (device, context) = (model.device().to_string(), model.context_size());

    let started = Instant::now();
    let mut generation = model.generate(&request)?;
    let (mut text, mut first_token) = (String::new(), None);
    for piece in &mut generation {
        let piece = piece?;
        first_token.get_or_insert_with(Instant::now);
        if !args.json {
            write!(out, "{piece}")?;
            out.flush()?;
        }
        text += &piece;
    }
    let first_token = first_token.unwrap_or(started);
    let (prefill, decode) = ((first_token - started).as_secs_f64(), first_token.elapsed().as_secs_f64());

    let (prompt, tokens) = (generation.prompt_tokens(), generation.tokens());
    let finish = generation.finish_reason().expect("a generation that ends without an error has a reason");
    if args.json {
        let result = json!({
            "device": device,
            "prompt_tokens": prompt,
            "tokens": tokens,
            "text": text,
            "finish_reason": finish.to_string(),
        });
        writeln!(out, "{result}")?;
    } else {
        writeln!(out)?;
    }
    if finish == FinishReason::Length && Some(tokens.len()) != args.max_tokens {
        tracing::warn!("the output was cut off at the end of the context, {context} tokens");
    }
    let mut speeds = format!("{} prompt tokens at {:.0}/s", prompt.len(), prompt.len() as f64 / prefill);
    // Prefill yields the first token, and a stop token costs a step too.
    let decode_steps = tokens.len() - usize::from(finish == FinishReason::Length);
    if decode_steps > 0 {
        speeds += &format!(", {} generated at {:.1}/s", tokens.len(), decode_steps as f64 / decode);
    }
    terminal::note(format_args!("[{device}: {speeds}]"));
    Ok(())
}

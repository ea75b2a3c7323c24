//! `ternion generate`

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::json;
use ternion_engine::Activity;
use ternion_text::{Format, Grammars};

use super::options::{LoadOptions, TemplateOption, TokenLimit, token_limit, with};
use super::sampling::SamplingOptions;
use super::stopwatch::Stopwatch;
use super::{Failure, Outcome, terminal};
use crate::{FinishReason, Image, Request};

#[derive(clap::Args)]
pub struct Args {
    /// A folder, a GGUF file, or a hub name such as owner/name or owner/name:Q4_K_M
    #[arg(short, long)]
    model: String,
    /// The prompt; - reads standard input
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// An image for the model to see before the prompt's text; may be given more than once
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    image: Vec<PathBuf>,
    /// A system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with = "chat_template")]
    raw: bool,
    #[command(flatten)]
    template: TemplateOption,
    /// The most tokens to generate; -1 goes on to a stop token, or the context's end
    #[arg(short = 'n', long, value_name = "N", value_parser = token_limit, default_value = "-1", allow_negative_numbers = true)]
    max_tokens: TokenLimit,
    /// End the text before this string; may be given more than once
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Hold the answer to the JSON Schema in this file; any thinking then goes to standard error
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Have a reasoning model answer without thinking first
    #[arg(long, conflicts_with = "raw")]
    no_think: bool,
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
        if self.prompt == "-" && self.json_schema.as_deref() == Some(Path::new("-")) {
            return Err(Failure::Usage("standard input can be the prompt or the schema, but not both".into()));
        }
        let text = if self.prompt == "-" { terminal::read_text(Path::new("-"))? } else { self.prompt.clone() };
        let request = if self.raw { Request::raw(text) } else { Request::chat(text) };
        let request =
            self.image.iter().try_fold(request, |request, path| Image::open(path).map(|it| request.image(it)))?;
        let request = with(request, self.system.clone(), Request::system);
        let request = with(request, self.no_think.then_some(false), Request::thinking);
        let mut request = self.stop.iter().fold(with(request, self.max_tokens, Request::max_tokens), Request::stop);
        request.inner.sampling = self.sampling.read()?;
        request.inner.check().map_err(|error| Failure::Usage(error.to_string()))?;
        let Some(path) = &self.json_schema else { return Ok(request) };
        let refusal = |why: &dyn Display| Failure::Failed(format!("{}: {why}", path.display()));
        let request = request.json_schema(&terminal::read_text(path)?).map_err(|why| refusal(&why))?;
        // Otherwise a fault would show only after the download and the load.
        let schema = request.inner.format.as_ref().and_then(Format::schema);
        schema.map(Grammars::check_schema).transpose().map_err(|why| refusal(&why))?;
        Ok(request)
    }
}

pub fn run(args: Args, out: &mut impl Write) -> Outcome {
    let request = args.request()?;
    let mut builder = args.template.apply(args.load.builder(&args.model))?;
    builder.vision.get_or_insert(!args.image.is_empty());
    let mut model = builder.load()?;
    let device = model.device().to_string();
    let context = model.context_size();

    let mut stopwatch = Stopwatch::start();
    let mut generation = model.generate(&request)?;
    let mut text = String::new();
    for piece in &mut generation {
        let piece = piece?;
        stopwatch.note_piece();
        if !args.json {
            write!(out, "{piece}")?;
            out.flush()?;
        }
        text += &piece;
    }

    let prompt = generation.prompt_tokens().to_vec();
    let tokens = generation.tokens().to_vec();
    let reasoning = generation.reasoning().to_owned();
    let finish = generation.finish_reason().expect("a generation that ends without an error has a reason");
    drop(generation);
    let Activity { drafted_tokens, accepted_tokens, .. } = model.activity();
    if args.json {
        let mut result = json!({
            "device": device,
            "prompt_tokens": prompt,
            "tokens": tokens,
            "text": text,
            "finish_reason": finish.to_string(),
            "draft_tokens": drafted_tokens,
            "accepted_draft_tokens": accepted_tokens,
        });
        if !reasoning.is_empty() {
            result["reasoning"] = reasoning.into();
        }
        writeln!(out, "{result}")?;
    } else {
        writeln!(out)?;
        if !reasoning.is_empty() {
            terminal::note(format_args!("[thinking: {reasoning}]"));
        }
    }
    if finish == FinishReason::Length && args.json_schema.is_some() {
        tracing::warn!("the JSON is unfinished: it needs more than {} tokens", tokens.len());
    }
    if finish == FinishReason::Length && Some(tokens.len()) != args.max_tokens {
        tracing::warn!("the output was cut off at the end of the context, {context} tokens");
    }
    let speeds = stopwatch.speeds(prompt.len(), tokens.len());
    let drafts = if drafted_tokens > 0 {
        format!(", {accepted_tokens} of {drafted_tokens} guesses accepted")
    } else {
        String::new()
    };
    terminal::note(format_args!("[{device}: {speeds}{drafts}]"));
    Ok(())
}

//! `ternion generate`

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::json;
use ternion_engine::Activity;
use ternion_text::{Format, Grammars};

use super::answering::AnswerOptions;
use super::options::with;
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
    #[command(flatten)]
    output: OutputOptions,
    #[command(flatten)]
    answer: AnswerOptions,
}

/// The options that a single answer has, and a chat does not.
#[derive(clap::Args)]
pub struct OutputOptions {
    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with_all = ["image", "system", "chat_template", "no_think"])]
    raw: bool,
    /// End the text before this string; may be given more than once
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Hold the answer to the JSON Schema in this file; any thinking then goes to standard error
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Print one JSON object at the end, instead of streaming text
    #[arg(long)]
    json: bool,
}

impl OutputOptions {
    pub fn is_given(&self) -> bool {
        self.raw || !self.stop.is_empty() || self.json_schema.is_some() || self.json
    }

    pub fn reads_standard_input(&self) -> bool {
        self.json_schema.as_deref() == Some(Path::new("-"))
    }
}

pub fn run(args: Args, out: &mut impl Write) -> Outcome {
    if args.prompt == "-" && args.output.reads_standard_input() {
        return Err(Failure::Usage("standard input can be the prompt or the schema, but not both".into()));
    }
    let prompt = if args.prompt == "-" { terminal::read_text(Path::new("-"))? } else { args.prompt };
    answer(&args.model, prompt, &args.answer, &args.output, out)
}

fn request(prompt: String, options: &AnswerOptions, output: &OutputOptions) -> Outcome<Request> {
    let request = if output.raw { Request::raw(prompt) } else { Request::chat(prompt) };
    let request =
        options.image.iter().try_fold(request, |request, path| Image::open(path).map(|it| request.image(it)))?;
    let request = with(request, options.system.clone(), Request::system);
    let request = with(request, options.no_think.then_some(false), Request::thinking);
    let mut request = output.stop.iter().fold(with(request, options.max_tokens, Request::max_tokens), Request::stop);
    request.inner.sampling = options.sampling.read()?;
    request.inner.check().map_err(|error| Failure::Usage(error.to_string()))?;
    let Some(path) = &output.json_schema else { return Ok(request) };
    let refusal = |why: &dyn Display| Failure::Failed(format!("{}: {why}", path.display()));
    let request = request.json_schema(&terminal::read_text(path)?).map_err(|why| refusal(&why))?;
    // Otherwise a fault would show only after the download and the load.
    let schema = request.inner.format.as_ref().and_then(Format::schema);
    schema.map(Grammars::check_schema).transpose().map_err(|why| refusal(&why))?;
    Ok(request)
}

pub fn answer(
    name: &str,
    prompt: String,
    options: &AnswerOptions,
    output: &OutputOptions,
    out: &mut impl Write,
) -> Outcome {
    let request = request(prompt, options, output)?;
    let mut builder = options.template.apply(options.load.builder(name))?;
    builder.vision.get_or_insert(!options.image.is_empty());
    let mut model = builder.load()?;
    let device = model.device().to_string();
    let context = model.context_size();

    let mut stopwatch = Stopwatch::start();
    let mut generation = model.generate(&request)?;
    let mut text = String::new();
    for piece in &mut generation {
        let piece = piece?;
        stopwatch.note_piece();
        if !output.json {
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
    if output.json {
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
    if finish == FinishReason::Length && output.json_schema.is_some() {
        tracing::warn!("the JSON is unfinished: it needs more than {} tokens", tokens.len());
    }
    if finish == FinishReason::Length && Some(tokens.len()) != options.max_tokens {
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

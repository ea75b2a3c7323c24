//! `ternion chat`

mod keyboard;

use std::future::pending;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use ternion_service::Sampling;

use self::keyboard::Keyboard;
use super::options::{LoadOptions, TemplateOption, TokenLimit, token_limit, with};
use super::sampling::SamplingOptions;
use super::stopwatch::Stopwatch;
use super::{Failure, Outcome, runtime, signals, terminal};
use crate::{Error, ErrorKind, FinishReason, Image, Message, Request, SharedModel};

const HELP: &str = "\
Ctrl-C stops an answer. End a line with \\ to go on in the next.
/image FILE adds an image to your next message.
/clear starts over, /exit or Ctrl-D leaves, and /help shows this.";

/// Old turns are dropped when they leave less than this for the answer, or a quarter of a small context.
const ANSWER_TOKENS: usize = 1024;

#[derive(clap::Args)]
pub struct Args {
    /// A folder, a GGUF file, or a hub name such as owner/name or owner/name:Q4_K_M
    #[arg(short, long)]
    model: String,
    /// An image for the first message; may be given more than once
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// A system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    template: TemplateOption,
    /// The most tokens in an answer; -1 goes on to a stop token, or the context's end
    #[arg(short = 'n', long, value_name = "N", value_parser = token_limit, default_value = "-1", allow_negative_numbers = true)]
    max_tokens: TokenLimit,
    /// Have a reasoning model answer without thinking first
    #[arg(long)]
    no_think: bool,
    /// Neither read nor save the lines typed in other chats
    #[arg(long)]
    no_history: bool,
    #[command(flatten, next_help_heading = "Sampling (defaults come from the checkpoint)")]
    sampling: SamplingOptions,
    #[command(flatten)]
    load: LoadOptions,
}

pub fn run(args: Args, out: &mut impl Write) -> Outcome {
    let sampling = args.sampling.read()?;
    let mut images = args.image.iter().map(Image::open).collect::<crate::Result<Vec<_>>>()?;
    let mut builder = args.template.apply(args.load.builder(&args.model))?.max_batch(1);
    builder.vision = builder.vision.or((!images.is_empty()).then_some(true));
    let model = builder.load_shared()?;
    if !model.service.prompter().has_template() {
        let remedy = "give one with --chat-template, or continue text with `ternion generate --raw`";
        return Err(Failure::Failed(format!("this model has no chat template; {remedy}")));
    }
    let runtime = runtime::start()?;
    let mut keyboard = Keyboard::open(!args.no_history)?;
    if io::stdin().is_terminal() {
        terminal::note(format_args!("{} on {}\n{HELP}", args.model, model.device()));
    }
    let mut chat = Chat { args: &args, sampling, model, turns: Vec::new() };
    while let Some(text) = keyboard.read()? {
        match text.trim() {
            "" => {}
            "/exit" | "/quit" | "/bye" => break,
            "/clear" | "/reset" => {
                chat.turns.clear();
                images.clear();
            }
            line if line.split_whitespace().next() == Some("/image") => {
                match chat.open_image(line["/image".len()..].trim()) {
                    Ok(image) => images.push(image),
                    Err(refusal) if io::stdin().is_terminal() => terminal::note(format_args!("error: {refusal}")),
                    Err(refusal) => return Err(refusal.into()),
                }
            }
            "/help" | "/?" => terminal::note(format_args!("{HELP}")),
            word if word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic)) => {
                terminal::note(format_args!("{word} is not a command; /help lists them"));
            }
            _ => {
                let question = images.drain(..).fold(Message::user(""), Message::with_image).with_text(&text);
                runtime.block_on(chat.answer(question, out))?;
            }
        }
    }
    Ok(())
}

/// A terminal quotes or escapes the path of a file that is dropped on it, and no shell is there to expand a `~`.
fn typed_path(typed: &str) -> PathBuf {
    let words = shlex::split(typed).filter(|words| words.len() == 1 && !Path::new(typed).exists() && cfg!(unix));
    let path = words.as_ref().map_or(typed.trim_matches('"'), |words| &words[0]);
    path.strip_prefix("~/").and_then(|rest| Some(dirs::home_dir()?.join(rest))).unwrap_or_else(|| path.into())
}

struct Chat<'a> {
    args: &'a Args,
    sampling: Sampling,
    model: SharedModel,
    /// Each question and its answer.
    turns: Vec<[Message; 2]>,
}

impl Chat<'_> {
    fn open_image(&self, typed: &str) -> crate::Result<Image> {
        self.model.service.prompter().vision().map_err(Error::invalid)?;
        if typed.is_empty() {
            return Err(Error::invalid("/image needs the path of a file"));
        }
        let image = Image::open(typed_path(typed))?;
        terminal::note(format_args!(
            "[an image of {} x {} goes with your next message]",
            image.width(),
            image.height()
        ));
        Ok(image)
    }

    async fn answer(&mut self, question: Message, out: &mut impl Write) -> Outcome {
        let mut stopwatch = Stopwatch::start();
        let submitted = self.turns_to_drop(&question).and_then(|dropped| {
            let mut request = self.request(dropped, &question);
            request.inner.sampling = self.sampling.clone();
            Ok((dropped, self.model.generate(&with(request, self.args.max_tokens, Request::max_tokens))?))
        });
        let (dropped, mut reply) = match submitted {
            // Someone who is typing can try again. A script's answers would no longer line up with its lines.
            Err(refusal) if refusal.kind() == ErrorKind::InvalidInput && io::stdin().is_terminal() => {
                terminal::note(format_args!("error: {refusal}"));
                return Ok(());
            }
            submitted => submitted?,
        };
        if dropped > 0 {
            tracing::warn!(
                "the context is nearly full, so the oldest {dropped} of {} turns are forgotten",
                self.turns.len()
            );
            self.turns.drain(..dropped);
        }

        // With nobody typing, Ctrl-C ends the whole chat.
        let interrupt = async { if io::stdin().is_terminal() { signals::interrupt().await } else { pending().await } };
        let mut text = String::new();
        let mut interrupt = std::pin::pin!(interrupt);
        let mut thinking_shown = 0;
        let mut show_thinking = |reasoning: &str| {
            if reasoning.len() > thinking_shown {
                terminal::note(format_args!("[thinking: {}]", &reasoning[thinking_shown..]));
                thinking_shown = reasoning.len();
            }
        };
        while let Some(piece) =
            tokio::select! { biased; Ok(()) = &mut interrupt => None, piece = reply.next() => piece }
        {
            let piece = piece?;
            stopwatch.note_piece();
            if !piece.is_empty() {
                show_thinking(reply.reasoning());
            }
            write!(out, "{piece}")?;
            out.flush()?;
            text += &piece;
        }
        writeln!(out)?;
        show_thinking(reply.reasoning());

        let cached = reply.cached_tokens();
        let generated = reply.tokens().len();
        let speeds = stopwatch.speeds(reply.prompt_tokens().len() - cached, generated);
        match reply.finish_reason() {
            None => terminal::note(format_args!("[stopped]")),
            Some(FinishReason::Stop | FinishReason::ToolCalls) => {
                terminal::note(format_args!("[{cached} cached, {speeds}]"))
            }
            Some(FinishReason::Length) => {
                terminal::note(format_args!("[{cached} cached, {speeds}, cut off at the limit]"))
            }
        }
        // What was shown of a stopped answer is part of the conversation.
        if !text.is_empty() {
            self.turns.push([question, Message::assistant(text)]);
        }
        Ok(())
    }

    fn request(&self, dropped: usize, question: &Message) -> Request {
        let turns = self.turns[dropped..].iter().flatten().chain([question]).cloned();
        let request = with(Request::conversation(turns), self.args.system.clone(), Request::system);
        with(request, self.args.no_think.then_some(false), Request::thinking)
    }

    /// Dropping any turn loses the cache, so they go half a context at a time.
    fn turns_to_drop(&self, question: &Message) -> crate::Result<usize> {
        let context = self.model.context_size();
        let prompter = self.model.service.prompter();
        let mut most = context - ANSWER_TOKENS.min(context / 4);
        for dropped in 0..self.turns.len() {
            let prompt = self.request(dropped, question).resolve(prompter)?.prompt;
            if prompter.encode(&prompt, context).map_err(Error::service)?.len() <= most {
                return Ok(dropped);
            }
            most = context / 2;
        }
        Ok(self.turns.len())
    }
}

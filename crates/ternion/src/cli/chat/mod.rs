//! `ternion chat`

mod commands;
mod keyboard;
mod transcript;

use std::future::pending;
use std::io::{self, IsTerminal, Write};

use ternion_service::Sampling;

use self::keyboard::Keyboard;
use super::answering::AnswerOptions;
use super::options::{TokenLimit, with};
use super::stopwatch::Stopwatch;
use super::{Failure, Outcome, runtime, signals, terminal};
use crate::{Error, ErrorKind, FinishReason, Image, Message, Request, SharedModel};

/// Old turns are dropped when they leave less than this for the answer, or a quarter of a small context.
const ANSWER_TOKENS: usize = 1024;

#[derive(clap::Args)]
pub struct Args {
    /// A folder, a GGUF file, or a hub name such as owner/name or owner/name:Q4_K_M
    #[arg(value_name = "MODEL", required_unless_present = "model", conflicts_with = "model")]
    plain_model: Option<String>,
    /// The model, as an option
    #[arg(short, long)]
    model: Option<String>,
    /// Neither read nor save the lines typed in other chats
    #[arg(long)]
    no_history: bool,
    #[command(flatten)]
    answer: AnswerOptions,
}

pub fn run(args: Args, out: &mut impl Write) -> Outcome {
    converse(&args.plain_model.or(args.model).unwrap_or_default(), &args.answer, !args.no_history, out)
}

pub fn converse(name: &str, options: &AnswerOptions, keeps_history: bool, out: &mut impl Write) -> Outcome {
    let mut chat = Chat::open(name, options)?;
    let runtime = runtime::start()?;
    let mut keyboard = Keyboard::open(keeps_history)?;
    if io::stdin().is_terminal() {
        terminal::note(format_args!("{name} on {}. /help lists the commands, and Ctrl-D leaves.", chat.model.device()));
    }
    while let Some(text) = keyboard.read()? {
        match commands::split(&text) {
            Some(("exit" | "quit" | "bye", _)) => break,
            Some((command, rest)) => match chat.obey(command, rest) {
                Ok(()) => {}
                Err(refusal) if io::stdin().is_terminal() => {
                    terminal::note(format_args!("error: {}", refusal.into_message()));
                }
                Err(refusal) => return Err(Failure::Failed(refusal.into_message())),
            },
            None if text.trim().is_empty() => {}
            None => {
                let question = chat.images.drain(..).fold(Message::user(""), Message::with_image).with_text(&text);
                runtime.block_on(chat.answer(question, out))?;
            }
        }
    }
    Ok(())
}

/// A question and its answer.
type Turn = [Message; 2];

struct Chat {
    model: SharedModel,
    system: Option<String>,
    sampling: Sampling,
    max_tokens: TokenLimit,
    thinking: Option<bool>,
    turns: Vec<Turn>,
    /// How many of the first turns the model no longer sees. They are still saved.
    forgotten: usize,
    /// For the next question.
    images: Vec<Image>,
}

impl Chat {
    fn open(name: &str, options: &AnswerOptions) -> Outcome<Self> {
        let sampling = options.sampling.read()?;
        let images = options.image.iter().map(Image::open).collect::<crate::Result<Vec<_>>>()?;
        let mut builder = options.template.apply(options.load.builder(name))?.max_batch(1);
        builder.vision = builder.vision.or((!images.is_empty()).then_some(true));
        let model = builder.load_shared()?;
        if !model.service.prompter().has_template() {
            let remedy = "give one with --chat-template, or continue text with `ternion generate --raw`";
            return Err(Failure::Failed(format!("this model has no chat template; {remedy}")));
        }
        Ok(Self {
            model,
            system: options.system.clone(),
            sampling,
            max_tokens: options.max_tokens,
            thinking: options.no_think.then_some(false),
            turns: Vec::new(),
            forgotten: 0,
            images,
        })
    }

    fn start_over(&mut self, turns: Vec<Turn>) {
        self.turns = turns;
        self.forgotten = 0;
        self.images.clear();
    }

    async fn answer(&mut self, question: Message, out: &mut impl Write) -> Outcome {
        let mut stopwatch = Stopwatch::start();
        let submitted = self.turns_to_drop(&question).and_then(|dropped| {
            let mut request = self.request(dropped, &question);
            request.inner.sampling = self.sampling.clone();
            Ok((dropped, self.model.generate(&with(request, self.max_tokens, Request::max_tokens))?))
        });
        let (dropped, mut reply) = match submitted {
            // Someone who is typing can try again. A script's answers would no longer line up with its lines.
            Err(refusal) if refusal.kind() == ErrorKind::InvalidInput && io::stdin().is_terminal() => {
                terminal::note(format_args!("error: {refusal}"));
                return Ok(());
            }
            submitted => submitted?,
        };
        if dropped > self.forgotten {
            tracing::warn!(
                "the context is nearly full, so the oldest {dropped} of {} turns are forgotten",
                self.turns.len()
            );
            self.forgotten = dropped;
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
        let request = with(Request::conversation(turns), self.system.clone(), Request::system);
        with(request, self.thinking, Request::thinking)
    }

    /// Dropping any turn loses the cache, so they go half a context at a time.
    fn turns_to_drop(&self, question: &Message) -> crate::Result<usize> {
        let context = self.model.context_size();
        let prompter = self.model.service.prompter();
        let mut most = context - ANSWER_TOKENS.min(context / 4);
        for dropped in self.forgotten..self.turns.len() {
            let prompt = self.request(dropped, question).resolve(prompter)?.prompt;
            if prompter.encode(&prompt, context).map_err(Error::service)?.len() <= most {
                return Ok(dropped);
            }
            most = context / 2;
        }
        Ok(self.turns.len())
    }
}

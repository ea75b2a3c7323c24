//! Chat templates: from a conversation to a prompt's tokens.

mod adapt;
mod budget;
mod collections;
mod dialect;
mod effort;
mod filters;
mod habits;
mod lists;
mod mend;
mod methods;
mod nesting;
mod parts;
mod program;
mod source;
mod tojson;
mod variables;

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use ternion_image::Image;

use self::budget::Budget;
use self::effort::Efforts;
use self::habits::Habits;
pub use self::parts::ImageTokens;
use self::parts::Parts;
use crate::disguise::{Controls, disguise};
use crate::form::{THINKING_TAGS, Tags};
use crate::{Conversation, Error, Form, Message, Result, Thinking, Tokenizer, sandbox};

/// A template that takes this long to fail has run into its limits, and is not tried again.
const SLOW_FAILURE: Duration = Duration::from_secs(2);
/// What transformers puts at the end of a message that is to be continued. Some templates look for it.
const CONTINUE_HERE: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

/// Lays a conversation out as the model saw it in training.
#[derive(Debug)]
pub struct ChatTemplate {
    source: String,
    special_tokens: BTreeMap<String, String>,
    thinking_tags: Option<Tags>,
    evident_form: Option<Form>,
    habits: OnceLock<Habits>,
    efforts: Efforts,
    images: Option<ImageTokens>,
    parts: OnceLock<Parts>,
}

/// A prompt, but for the cells of its images.
#[derive(Clone, Debug)]
pub struct Encoded {
    /// The tokens before, between and after the runs of those cells.
    pub segments: Vec<Vec<u32>>,
    /// In the prompt's order.
    pub images: Vec<Image>,
    /// What it leaves to be thought.
    pub thinking: Thinking,
}

/// A conversation as its template writes it.
struct LaidOut {
    text: String,
    thinking: Thinking,
    /// Messages may have changed places.
    images: Vec<Image>,
}

impl ChatTemplate {
    /// Checks that `source` compiles. Each of `special_tokens`, such as `bos_token`, becomes one of its variables.
    pub fn new(source: &str, special_tokens: &BTreeMap<String, String>) -> Result<Self> {
        let source = source::prepare(source)?;
        sandbox::run(Error::Template, || program::compile(&source).map(drop))?;
        let thinking_tags = THINKING_TAGS.into_iter().find(|tags| tags.iter().any(|tag| source.contains(tag)));
        Ok(Self {
            evident_form: Form::of_source(&source),
            source,
            special_tokens: special_tokens.clone(),
            thinking_tags,
            habits: OnceLock::new(),
            efforts: Efforts::default(),
            images: None,
            parts: OnceLock::new(),
        })
    }

    /// For a model that sees.
    pub fn see_with(&mut self, tokens: ImageTokens) {
        self.images = Some(tokens);
        self.parts = OnceLock::new();
    }

    /// The prompt for the reply that follows `conversation`, and what it leaves to be thought.
    ///
    /// The ids are those of transformers' `apply_chat_template`, except that a special token spelled inside a message
    /// is encoded as ordinary text, that the tokenizer's BOS is added where the template leaves it out, and that what
    /// the template would refuse or drop is first put in a way that it takes.
    ///
    /// `spell` gives the texts that replace an image's placeholder: those before, between and after the runs of its cells.
    pub fn encode_around_images(
        &self,
        tokenizer: &Tokenizer,
        conversation: &Conversation,
        spell: &dyn Fn(&Image) -> Vec<String>,
    ) -> Result<Encoded> {
        let is_named = |token: &str| self.special_tokens.values().any(|named| named == token);
        let is_forms = |token: &str| self.evident_form().definition().controls.contains(&token);
        let controls =
            tokenizer.added_tokens().filter(|&(token, special)| special || is_named(token) || is_forms(token));
        let of_images =
            self.images.iter().flat_map(|it| it.reserved.iter().chain([&it.placeholder])).map(String::as_str);
        let mut conversation = conversation.clone();
        let originals = disguise(&mut conversation, &Controls::new(controls.map(|(token, _)| token).chain(of_images)))?;
        self.adapt_effort(&mut conversation);

        let LaidOut { text, thinking, images } = match self.lay_out(conversation) {
            // The same request would only fail again, so the fault is put down to it.
            Err(Error::Template(problem)) if self.habits().works => Err(Error::Conversation(problem)),
            other => other,
        }?;
        let bos = tokenizer.missing_bos(&text);
        let encode = |text: &String| match originals.is_empty() {
            true => tokenizer.encode_rendered(text),
            false => tokenizer.encode_disguised(text, |it| originals.get(&it).copied().unwrap_or(it)),
        };
        let mut segments: Vec<_> =
            self.cut_at_cells(text, &images, spell)?.iter().map(encode).collect::<Result<_>>()?;
        segments[0].splice(..0, bos);
        Ok(Encoded { segments, images, thinking })
    }

    /// Likewise, for a conversation that has no images.
    pub fn encode(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<(Vec<u32>, Thinking)> {
        let Encoded { segments, thinking, .. } = self.encode_around_images(tokenizer, conversation, &|_| Vec::new())?;
        Ok((segments.concat(), thinking))
    }

    /// A special token follows each run of cells, so the texts between runs have the same tokens apart as together.
    fn cut_at_cells(
        &self,
        text: String,
        images: &[Image],
        spell: &dyn Fn(&Image) -> Vec<String>,
    ) -> Result<Vec<String>> {
        if images.is_empty() {
            return Ok(vec![text]);
        }
        let around = Vec::from_iter(self.images.iter().flat_map(|it| text.split(&it.placeholder)));
        if around.len() != images.len() + 1 {
            let shown = around.len().saturating_sub(1);
            return Err(Error::Conversation(format!("it shows {shown} images in the place of {}", images.len())));
        }
        let mut texts = Vec::new();
        let mut open = around[0].to_owned();
        for (image, after) in images.iter().zip(&around[1..]) {
            for (index, own) in spell(image).iter().enumerate() {
                texts.extend((index > 0).then(|| std::mem::take(&mut open)));
                open += own;
            }
            open += after;
        }
        texts.push(open);
        Ok(texts)
    }

    /// How its model writes calls.
    pub fn form(&self) -> Form {
        self.evident_form.unwrap_or_else(|| self.habits().form)
    }

    /// Its form as far as that shows without trying the template. All forms that differ in more than calls do.
    pub fn evident_form(&self) -> Form {
        self.evident_form.unwrap_or_default()
    }

    /// Whether it can lay out more than one call in a turn, and so its model is likely to know when to stop calling.
    pub fn knows_parallel_calls(&self) -> bool {
        self.habits().lists_tools && !self.habits().takes_single_calls
    }

    /// The most tokens at the end of a prompt that open the reply. Once that is history, they may be written otherwise.
    pub fn header_tokens(&self, tokenizer: &Tokenizer) -> Result<usize> {
        let header = |thinking| {
            let trial = Conversation { thinking, ..vec![Message::new("user", "Hello")].into() };
            let prompt = tokenizer.encode_rendered(&self.prompt(&trial)?.0)?;
            let history = tokenizer.encode_rendered(&self.render(&trial, false)?)?;
            Ok(prompt.len() - prompt.iter().zip(history).take_while(|(token, other)| *token == other).count())
        };
        let usual = header(None)?;
        if self.thinking_tags.is_some() { Ok(usual.max(header(Some(false))?)) } else { Ok(usual) }
    }

    /// The text that transformers gives, for messages in the shape that the form wants. What they spell is no longer
    /// told apart from the template's own.
    pub fn render(&self, conversation: &Conversation, add_generation_prompt: bool) -> Result<String> {
        let parts = self.parts.get_or_init(|| Parts::probe(self));
        let inline = self.images.as_ref().map_or("", |it| &it.inline);
        self.render_with(conversation, add_generation_prompt, &|message| parts.content(message, inline))
    }

    fn render_with(
        &self,
        conversation: &Conversation,
        add_generation_prompt: bool,
        content: &dyn Fn(&Message) -> serde_json::Value,
    ) -> Result<String> {
        let adapt = |variables: &mut _| (self.evident_form().definition().adapt)(variables, &self.source);
        let (variables, size) = variables::of(conversation, add_generation_prompt, content, adapt);
        let environment = dialect::environment(&self.special_tokens);
        sandbox::run(Error::Template, || program::render(&self.source, environment, variables, Budget::for_size(size)))
    }

    /// Mends a conversation that is refused, a step at a time. If nothing helps, the first refusal stands.
    fn lay_out(&self, mut conversation: Conversation) -> Result<LaidOut> {
        let started = Instant::now();
        let refusal = match self.adapted_prompt(&conversation, None) {
            Err(refusal) if self.habits().works => refusal,
            prompt => return prompt,
        };
        let plainest = self.habits().plainest();
        let remedies: [(fn(&mut Conversation), _); 3] =
            [(mend::turns, None), (mend::tools, None), (|_| (), Some(&plainest))];
        for (mend, habits) in remedies {
            if started.elapsed() > SLOW_FAILURE {
                break;
            }
            mend(&mut conversation);
            if let Ok(prompt) = self.adapted_prompt(&conversation, habits) {
                return Ok(prompt);
            }
        }
        Err(refusal)
    }

    /// By default `habits` are the template's own.
    fn adapted_prompt(&self, conversation: &Conversation, habits: Option<&Habits>) -> Result<LaidOut> {
        let adapted = |last: Option<Message>| {
            let mut conversation = conversation.clone();
            conversation.messages.extend(last);
            adapt::adapt(&mut conversation, || habits.unwrap_or_else(|| self.habits()));
            conversation
        };
        let laid_out = |(text, thinking), adapted: &Conversation| LaidOut {
            text,
            thinking,
            images: adapted.images().cloned().collect(),
        };
        if !conversation.beginning.is_empty() {
            let begun = adapted(Some(Message::new("assistant", format!("{}{CONTINUE_HERE}", conversation.beginning))));
            let started = Instant::now();
            match self.render(&begun, false).map(|text| cut_at_continuation(&text)) {
                Ok(Some(text)) => return Ok(laid_out((text, Thinking::Unexpected), &begun)),
                Err(error) if started.elapsed() > SLOW_FAILURE => return Err(error),
                // The reply's header will do.
                Ok(None) | Err(_) => {}
            }
        }
        let adapted = adapted(None);
        let prompt = match conversation.omits_generation_prompt && conversation.beginning.is_empty() {
            true => (self.render(&adapted, false)?, Thinking::Unexpected),
            false => self.prompt(&adapted)?,
        };
        Ok(laid_out(prompt, &adapted))
    }

    fn prompt(&self, conversation: &Conversation) -> Result<(String, Thinking)> {
        let mut text = self.render(conversation, true)?;
        let form = self.evident_form();
        if let Some(headers) = form.headers().filter(|headers| !text.ends_with(headers.end)) {
            if !text.ends_with(headers.role) {
                text += headers.role;
            }
            return Ok(match conversation.beginning.is_empty() {
                true => (text, Thinking::InHeader(form)),
                false => (text + headers.answers[0] + &conversation.beginning, Thinking::Unexpected),
            });
        }
        let may_think = conversation.thinking != Some(false) && conversation.beginning.is_empty();
        let thinking = match self.thinking_tags {
            Some(tags @ [opener, _]) if text.trim_end().ends_with(opener) && may_think => Thinking::Open(tags),
            // The template has no switch.
            Some([opener, closer]) if text.trim_end().ends_with(opener) => {
                text.extend(["\n", closer, "\n\n"]);
                Thinking::Unexpected
            }
            Some(tags @ [_, closer]) if may_think && !text.trim_end().ends_with(closer) => Thinking::Possible(tags),
            Some(_) | None => Thinking::Unexpected,
        };
        Ok((text + &conversation.beginning, thinking))
    }

    fn habits(&self) -> &Habits {
        self.habits.get_or_init(|| Habits::probe(self))
    }
}

/// As in transformers, a template that trims the end of a message also trims the part that is continued.
fn cut_at_continuation(text: &str) -> Option<String> {
    let (before, tag) = text.split_at(text.rfind(CONTINUE_HERE.trim_end())?);
    Some(if tag.starts_with(CONTINUE_HERE) { before } else { before.trim_end() }.into())
}

//! From texts to an encoder's sequences.

use std::num::NonZero;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use ternion_formats::TextFiles;
use ternion_formats::pipeline::{Layout, Pipeline};
use ternion_text::{ChatTemplate, Conversation, Message, Tokenizer};

use crate::prompter::{most_bytes, open_tokenizer};
use crate::{Error, Result};

/// The text that makes a thread worth starting.
const BYTES_PER_THREAD: usize = 8 << 10;
/// The names that checkpoints and clients have for the prompt of each side of a search.
const SYNONYMS: [&[&str]; 2] = [&["query", "search_query"], &["document", "passage", "corpus", "search_document"]];

/// What is embedded.
#[derive(Clone, Debug)]
pub enum Input {
    /// It gets the prompt, and the special tokens.
    Text(String),
    /// Taken as they are.
    Tokens(Vec<u32>),
}

/// How a request's texts are put to the model.
#[derive(Clone, Debug, Default)]
pub struct Wording {
    /// What goes before each text, or a reranker's instruction. By default it is the checkpoint's.
    pub prompt: Option<String>,
    /// The name of one of the checkpoint's prompts, in place of that.
    pub prompt_name: Option<String>,
    /// Whether a text that is too long loses its end, and is not refused.
    pub truncates: bool,
    /// A limit on a text's tokens, below the model's.
    pub max_tokens: Option<usize>,
    /// A reranker reads only so many tokens of each document.
    pub max_document_tokens: Option<usize>,
    /// A limit on the tokens of all sequences together, each of which repeats the prompt and the query.
    pub max_total_tokens: Option<usize>,
}

/// One input of the encoder.
#[derive(Default)]
pub struct Sequence {
    pub(super) tokens: Vec<u32>,
    /// Empty unless it is a pair.
    pub(super) types: Vec<u32>,
    pub(super) unpooled: usize,
    pub(super) is_truncated: bool,
}

/// A model's tokenizer, and its way of laying out texts.
pub struct Framer {
    tokenizer: Tokenizer,
    pub(super) pipeline: Pipeline,
    template: Option<ChatTemplate>,
}

/// One request's use of a [`Framer`].
pub struct Framing<'a> {
    framer: &'a Framer,
    prompt: &'a str,
    limit: usize,
    truncates: bool,
    document_limit: Option<usize>,
    total_limit: usize,
}

impl Framer {
    /// A checkpoint's.
    pub fn open(text: &TextFiles, pipeline: Pipeline) -> Result<Self> {
        let compile = || {
            let source = text.chat_template.clone().unwrap_or_else(|| Err("the model needs one, and has none".into()));
            ChatTemplate::new(&source.map_err(ternion_text::Error::Template)?, &text.special_tokens)
        };
        let template = matches!(pipeline.layout, Layout::Chat { .. }).then(compile).transpose()?;
        Ok(Self { tokenizer: open_tokenizer(text)?, pipeline, template })
    }

    /// The tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    pub(super) fn framing<'a>(&'a self, wording: &'a Wording, context: usize) -> Result<Framing<'a>> {
        let prompt = match (&wording.prompt, &wording.prompt_name) {
            (Some(_), Some(_)) => return Err(Error::request("prompt_name", "give a prompt or its name, and not both")),
            (Some(prompt), None) => prompt,
            (None, Some(name)) => self.named_prompt(name)?,
            (None, None) => &self.pipeline.default_prompt,
        };
        if prompt.len() > most_bytes(0) {
            return Err(Error::request("prompt", format!("a prompt has at most {} bytes", most_bytes(0))));
        }
        if matches!(&self.pipeline.layout, Layout::Form(form) if !form.contains("{prompt}") && !prompt.is_empty()) {
            return Err(Error::request("prompt", "this model takes no instruction"));
        }
        let limit = wording.max_tokens.map_or(context, |most| most.min(context));
        let (document_limit, total_limit) =
            (wording.max_document_tokens, wording.max_total_tokens.unwrap_or(usize::MAX));
        Ok(Framing { framer: self, prompt, limit, truncates: wording.truncates, document_limit, total_limit })
    }

    /// A model that has no prompt for queries or for documents takes them as they are.
    fn named_prompt(&self, name: &str) -> Result<&str> {
        let prompts = &self.pipeline.prompts;
        let synonyms = SYNONYMS.into_iter().find(|names| names.contains(&name));
        let mut found =
            [name].into_iter().chain(synonyms.into_iter().flatten().copied()).filter_map(|it| prompts.get(it));
        match found.clone().find(|prompt| !prompt.is_empty()).or(found.next()) {
            Some(prompt) => Ok(prompt),
            None if synonyms.is_some() => Ok(&self.pipeline.default_prompt),
            None => {
                let names = Vec::from_iter(prompts.keys().map(String::as_str)).join(", ");
                let known = if names.is_empty() { "none".into() } else { names };
                Err(Error::request("prompt_name", format!("the model has no prompt of that name; it has {known}")))
            }
        }
    }
}

impl Framing<'_> {
    pub fn inputs(&self, inputs: &[Input], vocabulary: usize) -> Result<Vec<Sequence>> {
        let unpooled = self.unpooled()?;
        let bytes = inputs.iter().map(|input| if let Input::Text(text) = input { text.len() } else { 0 }).sum();
        self.each(inputs, bytes, |index, input| match input {
            Input::Tokens(tokens) => self.ids(index, tokens, vocabulary),
            Input::Text(text) if self.framer.pipeline.layout != Layout::Framed => self.laid_out(index, None, text),
            Input::Text(text) => {
                let sequence = self.framed(index, &self.tokenize(index, self.prompt, text)?, None)?;
                Ok(Sequence { unpooled: unpooled.min(sequence.tokens.len() - 1), ..sequence })
            }
        })
    }

    pub fn pairs(&self, query: &str, documents: &[String]) -> Result<Vec<Sequence>> {
        let bytes = documents.iter().map(String::len).sum();
        if self.framer.pipeline.layout != Layout::Framed {
            return self.each(documents, bytes, |index, document| self.laid_out(index, Some(query), document));
        }
        let query = self.tokenize(0, self.prompt, query)?;
        self.each(documents, bytes, |index, text| {
            let document = self.tokenize(index, "", text)?;
            self.framed(index, &query, Some(&document[..document.len().min(self.document_limit.unwrap_or(usize::MAX))]))
        })
    }

    /// [`map_in_parallel`], which stops as soon as there are too many tokens.
    fn each<T: Sync>(
        &self,
        items: &[T],
        bytes: usize,
        frame: impl Fn(usize, &T) -> Result<Sequence> + Sync,
    ) -> Result<Vec<Sequence>> {
        let (total, most) = (AtomicUsize::new(0), self.total_limit);
        map_in_parallel(items, bytes, |index, item| {
            let sequence = frame(index, item)?;
            if total.fetch_add(sequence.tokens.len(), Relaxed) + sequence.tokens.len() > most {
                let problem =
                    format!("with their prompt or query, the texts have over {most} tokens in all; send fewer");
                return Err(Error::request("prompt", problem));
            }
            Ok(sequence)
        })
    }

    /// The tokens of the prompt, with any that come before it.
    fn unpooled(&self) -> Result<usize> {
        let tokenizer = &self.framer.tokenizer;
        if self.prompt.is_empty() || self.framer.pipeline.pools_prompt {
            return Ok(0);
        }
        let [ids, _] = tokenizer.frame(&self.tokenize(0, self.prompt, "")?, None)?;
        Ok(ids.len() - usize::from(ids.last().is_some_and(|&id| tokenizer.is_special_id(id))))
    }

    fn too_long(&self, index: usize, count: usize, unit: &str) -> Error {
        Error::InputTooLong { index, size: format!("{count} {unit}"), context: self.limit }
    }

    fn tokenize(&self, index: usize, prompt: &str, text: &str) -> Result<Vec<u32>> {
        let Framer { tokenizer, pipeline, .. } = self.framer;
        if !self.truncates && text.len() > most_bytes(self.limit) {
            return Err(self.too_long(index, text.len(), "bytes"));
        }
        let text = [prompt, text].concat();
        let text = if pipeline.lowercases { text.to_lowercase() } else { text };
        Ok(if self.truncates {
            tokenizer.encode_start(&text, self.limit)?
        } else {
            tokenizer.encode_rendered(&text)?
        })
    }

    fn ids(&self, index: usize, tokens: &[u32], vocabulary: usize) -> Result<Sequence> {
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            let problem = format!(
                "input {index} has token {token}, and the model's last is {}; send texts, or ids from this model's own \
                 tokenizer (in LangChain, set `check_embedding_ctx_length=False`)",
                vocabulary - 1
            );
            return Err(Error::request("input", problem));
        }
        if tokens.len() > self.limit && !self.truncates {
            return Err(self.too_long(index, tokens.len(), "tokens"));
        }
        let kept = tokens.iter().copied().take(self.limit).collect();
        not_empty(index, Sequence { tokens: kept, is_truncated: tokens.len() > self.limit, ..Sequence::default() })
    }

    fn framed(&self, index: usize, first: &[u32], second: Option<&[u32]>) -> Result<Sequence> {
        let tokenizer = &self.framer.tokenizer;
        let frame = tokenizer.frame(&[], second.map(|_| &[][..]))?[0].len();
        let lengths = [first.len(), second.map_or(0, <[u32]>::len)];
        let total = frame + lengths[0] + lengths[1];
        if total > self.limit && (!self.truncates || frame > self.limit) {
            return Err(self.too_long(index, total, "tokens"));
        }
        let kept = longest_first(lengths, self.limit - frame);
        let [tokens, types] = tokenizer.frame(&first[..kept[0]], second.map(|second| &second[..kept[1]]))?;
        let types = if second.is_some() { types } else { Vec::new() };
        not_empty(index, Sequence { tokens, types, unpooled: 0, is_truncated: kept != lengths })
    }

    /// Within a template or a form, whose own words must all stay. So only the query and the text are cut.
    fn laid_out(&self, index: usize, query: Option<&str>, text: &str) -> Result<Sequence> {
        let most = most_bytes(self.limit);
        let whole = [query.unwrap_or_default(), text];
        if !self.truncates && whole[0].len() + whole[1].len() > most {
            return Err(self.too_long(index, whole[0].len() + whole[1].len(), "bytes"));
        }
        let mut texts = whole.map(|text| &text[..text.floor_char_boundary(most)]);
        if let Some(count) = self.document_limit.filter(|_| query.is_some()) {
            texts[1] = self.start_of(texts[1], &self.own_tokens(texts[1])?, count)?;
        }
        loop {
            let tokens = self.lay_out(query.map(|_| texts[0]), texts[1])?;
            let Some(excess @ 1..) = tokens.len().checked_sub(self.limit) else {
                return not_empty(index, Sequence { tokens, is_truncated: texts != whole, ..Sequence::default() });
            };
            let own = [self.own_tokens(texts[0])?, self.own_tokens(texts[1])?];
            let count = own[0].len() + own[1].len();
            if !self.truncates || count == 0 || texts == ["", ""] {
                return Err(self.too_long(index, tokens.len(), "tokens"));
            }
            let kept = longest_first([own[0].len(), own[1].len()], count.saturating_sub(excess));
            texts = [self.start_of(texts[0], &own[0], kept[0])?, self.start_of(texts[1], &own[1], kept[1])?];
        }
    }

    fn own_tokens(&self, text: &str) -> Result<Vec<u32>> {
        let conversation = vec![Message::new("user", text)].into();
        Ok(self.framer.tokenizer.encode_laid_out(conversation, |it| Ok(it.messages[0].content.clone()))?)
    }

    /// The part of `text` that `count` of its `tokens` spell. Unless that is all of them, it is shorter.
    fn start_of<'t>(&self, text: &'t str, tokens: &[u32], count: usize) -> Result<&'t str> {
        if count >= tokens.len() {
            return Ok(text);
        }
        let kept = self.framer.tokenizer.decode_with_special(&tokens[..count])?;
        Ok(&text[..text.floor_char_boundary(kept.len().min(text.len().saturating_sub(1)))])
    }

    fn lay_out(&self, query: Option<&str>, text: &str) -> Result<Vec<u32>> {
        let Framer { tokenizer, pipeline, template } = self.framer;
        let system = (!self.prompt.is_empty()).then(|| Message::new("system", self.prompt));
        let own = Message::new(if query.is_some() { "document" } else { "user" }, text);
        let messages =
            Vec::from_iter([system, query.map(|query| Message::new("query", query)), Some(own)].into_iter().flatten());
        Ok(tokenizer.encode_laid_out(messages.into(), |conversation| match (&pipeline.layout, template) {
            (&Layout::Chat { opens_reply }, Some(template)) => template.render(conversation, opens_reply),
            (Layout::Form(form), _) => Ok(fill(form, conversation)),
            (Layout::Framed | Layout::Chat { .. }, _) => {
                unreachable!("a chat has a template, and a frame is no layout")
            }
        })?)
    }
}

fn not_empty(index: usize, sequence: Sequence) -> Result<Sequence> {
    if sequence.tokens.is_empty() {
        Err(Error::request("input", format!("input {index} has no tokens")))
    } else {
        Ok(sequence)
    }
}

/// In one pass, so that a text may spell the name of a blank.
fn fill(form: &str, conversation: &Conversation) -> String {
    let content = |role| conversation.messages.iter().find(|it| it.role == role).map_or("", |it| &it.content);
    let blanks = [("prompt}", content("system")), ("query}", content("query")), ("document}", content("document"))];
    let mut parts = form.split('{');
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        text.extend(
            blanks.iter().find_map(|(name, value)| Some([*value, part.strip_prefix(name)?])).unwrap_or(["{", part]),
        );
    }
    text
}

/// How much of each of two texts is kept in so much `room`. As in transformers, the longer one is cut first.
fn longest_first([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}

/// `work` for each of `items` with its index, or its first failure. They have so many `bytes` of text in all.
fn map_in_parallel<T: Sync>(
    items: &[T],
    bytes: usize,
    work: impl Fn(usize, &T) -> Result<Sequence> + Sync,
) -> Result<Vec<Sequence>> {
    let threads = match bytes / BYTES_PER_THREAD {
        0 | 1 => 1,
        wanted => wanted.min(thread::available_parallelism().map_or(1, NonZero::get)),
    };
    let each = items.len().div_ceil(threads).max(1);
    let run = |start: usize| {
        (start..items.len().min(start + each)).map(|index| work(index, &items[index])).collect::<Result<Vec<_>>>()
    };
    thread::scope(|scope| {
        let spawn = |start| (start, thread::Builder::new().spawn_scoped(scope, move || run(start)));
        let helpers = Vec::from_iter((each..items.len()).step_by(each).map(spawn));
        let mut all = run(0)?;
        for (start, helper) in helpers {
            // A thread that cannot be started leaves its share to this one.
            all.extend(helper.map_or_else(
                |_| run(start),
                |it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            )?);
        }
        Ok(all)
    })
}

#[test]
fn a_pair_is_cut_as_if_the_longer_text_lost_one_token_after_another() {
    for number in 0..8_usize.pow(3) {
        let [first, second, room] = [number % 8, number / 8 % 8, number / 64];
        let mut kept = [first, second];
        while kept[0] + kept[1] > room {
            // Of two that have become equal, the one that was shorter goes on losing.
            let loser = if kept[0] == kept[1] { usize::from(first > second) } else { usize::from(kept[1] > kept[0]) };
            kept[loser] -= 1;
        }
        assert_eq!(longest_first([first, second], room), kept, "{first} and {second} in {room}");
    }
}

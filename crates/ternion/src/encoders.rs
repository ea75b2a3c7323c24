//! Models that embed texts, and models that rerank them.

use ternion_service::{EncoderService, Input, Wording};

use crate::{Device, Error, Model, Result};

/// How texts are put to an [`Embedder`] or a [`Reranker`]. By default that is as its checkpoint says.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EncodeOptions {
    pub(crate) wording: Wording,
    pub(crate) dimensions: Option<usize>,
}

impl EncodeOptions {
    /// Puts the checkpoint's prompt of this name before each text. Every model takes `query` and `document`.
    pub fn prompt_name(mut self, name: impl Into<String>) -> Self {
        self.wording.prompt_name = Some(name.into());
        self
    }

    /// Puts this before each text, such as `query: `. A reranker takes it as its instruction.
    pub fn prompt(mut self, prompt: impl Into<String>) -> Self {
        self.wording.prompt = Some(prompt.into());
        self
    }

    /// Cuts the end off a text that is longer than the model takes. By default such a text is an error.
    pub fn truncate(mut self, is_on: bool) -> Self {
        self.wording.truncates = is_on;
        self
    }

    /// Keeps only so many leading numbers of each vector. If the model's vectors have a length of one, so do these.
    pub fn dimensions(mut self, count: usize) -> Self {
        self.dimensions = Some(count);
        self
    }
}

/// A model that turns texts into vectors. Clone it for each thread: the texts of all are packed into shared steps.
///
/// ```
/// use ternion::{Embedder, EncodeOptions};
///
/// # let name = "tests/data/encoders/bert";
/// let embedder = Embedder::load(name)?;
/// let documents = embedder.embed(&["The fox was brave.", "It rained all day."])?;
/// let queries = embedder.embed_with(&["Who was brave?"], &EncodeOptions::default().prompt_name("query"))?;
/// assert_eq!([documents[1].len(), queries[0].len()], [embedder.dimensions(); 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Embedder {
    pub(crate) service: EncoderService,
    pub(crate) device: Device,
}

impl Embedder {
    /// Loads a folder, a GGUF file, or a hub name such as `sentence-transformers/all-MiniLM-L6-v2`. For other options
    /// than the defaults, see [`crate::ModelBuilder::load_embedder`].
    pub fn load(name: impl Into<String>) -> Result<Self> {
        Model::builder(name).load_embedder()
    }

    /// The device that it runs on, and so its back end.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The longest text in tokens, with its prompt and special tokens.
    pub fn context_size(&self) -> usize {
        self.service.shape().context
    }

    /// The numbers in a vector.
    pub fn dimensions(&self) -> usize {
        self.service.dimensions()
    }

    /// A vector for each of `texts`. It blocks until they are done.
    pub fn embed(&self, texts: &[impl AsRef<str>]) -> Result<Vec<Vec<f32>>> {
        self.embed_with(texts, &EncodeOptions::default())
    }

    /// Likewise, with options.
    pub fn embed_with(&self, texts: &[impl AsRef<str>], options: &EncodeOptions) -> Result<Vec<Vec<f32>>> {
        let inputs = Vec::from_iter(texts.iter().map(|text| Input::Text(text.as_ref().into())));
        let pending =
            self.service.frame(&inputs, &options.wording).and_then(|it| self.service.embed(it, options.dimensions));
        pending.and_then(pollster::block_on).map(|embeddings| embeddings.results).map_err(Error::service)
    }
}

/// A model that reads a query and a document together, and says how well they match. It is shared like an [`Embedder`].
///
/// ```
/// # let name = "tests/data/encoders/bert-reranker";
/// let reranker = ternion::Reranker::load(name)?;
/// let scores = reranker.score("Who was brave?", &["The fox was brave.", "It rained all day."])?;
/// assert!(scores.len() == 2 && scores.iter().all(|score| (0.0..=1.0).contains(score)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Reranker {
    pub(crate) service: EncoderService,
    pub(crate) device: Device,
}

impl Reranker {
    /// Loads a folder, a GGUF file, or a hub name such as `cross-encoder/ms-marco-MiniLM-L6-v2`. For other options than
    /// the defaults, see [`crate::ModelBuilder::load_reranker`].
    pub fn load(name: impl Into<String>) -> Result<Self> {
        Model::builder(name).load_reranker()
    }

    /// The device that it runs on, and so its back end.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The most tokens of a query and a document together.
    pub fn context_size(&self) -> usize {
        self.service.shape().context
    }

    /// A score from 0 to 1 for each of `documents`, in their order. It blocks until they are done.
    pub fn score(&self, query: &str, documents: &[impl AsRef<str>]) -> Result<Vec<f32>> {
        self.score_with(query, documents, &EncodeOptions::default())
    }

    /// Likewise, with options.
    pub fn score_with(&self, query: &str, documents: &[impl AsRef<str>], options: &EncodeOptions) -> Result<Vec<f32>> {
        let documents = Vec::from_iter(documents.iter().map(|text| text.as_ref().to_owned()));
        let pending = self.service.rerank(query, &documents, &options.wording);
        pending.and_then(pollster::block_on).map(|scores| scores.results).map_err(Error::service)
    }
}

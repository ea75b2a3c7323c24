//! A handle through which any number of threads share a model that embeds or ranks texts.

mod framer;
mod worker;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};

use futures_channel::oneshot;
use ternion_engine::{Activity, Encoder};
use ternion_formats::pipeline::Task;

pub use self::framer::{Framer, Input, Sequence, Wording};
use self::worker::{Job, Place, Status};
use crate::thread::{ModelThread, drop_last};
use crate::{EngineLimits, Error, Result};

/// The most that the tokens and the results of waiting requests take. A request that finds none is never refused.
const QUEUE_BYTES: usize = 256 << 20;

/// Packs its callers' texts into steps. The encoder is dropped with the last clone and the last unfinished request.
#[derive(Clone)]
pub struct EncoderService(Arc<Shared>);

struct Shared {
    framer: Framer,
    shape: EngineLimits,
    width: usize,
    max_queue: usize,
    status: Arc<Status>,
    /// Dropped before the thread, which ends when it is.
    jobs: mpsc::Sender<Job>,
    _thread: ModelThread,
}

/// A vector for each input.
pub type Embeddings = Encoded<Vec<f32>>;
/// For each document, the probability that it matches the query.
pub type Scores = Encoded<f32>;

/// What a request gave.
pub struct Encoded<T> {
    /// In the order of its inputs.
    pub results: Vec<T>,
    /// Those that the model read.
    pub tokens: usize,
    /// How many inputs lost their ends.
    pub truncated: usize,
}

impl EncoderService {
    /// Moves `encoder` to a thread of its own. Beside one request, `max_queue` more may be under way.
    pub fn start(encoder: Encoder, framer: Framer, max_queue: usize) -> Result<Self> {
        let shape = EngineLimits { context: encoder.context(), vocabulary: encoder.vocabulary() };
        let width = encoder.width();
        let (jobs, inbox) = mpsc::channel();
        let status = Arc::<Status>::default();
        let its_status = status.clone();
        let _thread = ModelThread::start("ternion-encoder", move || worker::run(encoder, &inbox, &its_status))?;
        Ok(Self(Arc::new(Shared { framer, shape, width, max_queue, status, jobs, _thread })))
    }

    /// Tokenizes `inputs` on the caller's thread, or refuses them all.
    pub fn frame(&self, inputs: &[Input], wording: &Wording) -> Result<Vec<Sequence>> {
        let Shared { framer, shape, .. } = &*self.0;
        framer.framing(wording, shape.context)?.inputs(inputs, shape.vocabulary)
    }

    /// Queues what [`Self::frame`] gave. Dropping the future cancels the work.
    pub fn embed(
        &self,
        sequences: Vec<Sequence>,
        dimensions: Option<usize>,
    ) -> Result<impl Future<Output = Result<Embeddings>> + Send + use<>> {
        let Shared { framer, width, .. } = &*self.0;
        let (width, dimensions) = (*width, dimensions.unwrap_or(self.dimensions()));
        if !(1..=width).contains(&dimensions) {
            return Err(Error::request(
                "dimensions",
                format!("this model's vectors have from 1 to {width}, not {dimensions}"),
            ));
        }
        let renormalizes = dimensions < width && framer.pipeline.normalizes();
        self.queue(sequences, move |mut vector| {
            vector.truncate(dimensions);
            if renormalizes {
                Embeddings::normalize(&mut vector);
            }
            vector
        })
    }

    /// Tokenizes and queues each pair of `query` and one of `documents`.
    pub fn rerank(
        &self,
        query: &str,
        documents: &[String],
        wording: &Wording,
    ) -> Result<impl Future<Output = Result<Scores>> + Send + use<>> {
        let Shared { framer, shape, .. } = &*self.0;
        let sign = if framer.pipeline.match_is_first { -1.0 } else { 1.0 };
        self.queue(framer.framing(wording, shape.context)?.pairs(query, documents)?, move |logits| {
            let lead = if let [first, second] = logits[..] { sign * (second - first) } else { logits[0] };
            1.0 / (1.0 + (-lead).exp())
        })
    }

    fn queue<T, F: Fn(Vec<f32>) -> T + Send>(
        &self,
        sequences: Vec<Sequence>,
        finish: F,
    ) -> Result<impl Future<Output = Result<Encoded<T>>> + Send + use<T, F>> {
        let Shared { shape, width, max_queue, status, jobs, .. } = &*self.0;
        self.health()?;
        if let Some(token) =
            sequences.iter().flat_map(|it| &it.tokens).find(|&&token| token as usize >= shape.vocabulary)
        {
            let problem = format!("it gave token {token}, which the model has no embedding for");
            return Err(ternion_text::Error::Tokenizer(problem).into());
        }
        let tokens: usize = sequences.iter().map(|sequence| sequence.tokens.len()).sum();
        let truncated = sequences.iter().filter(|sequence| sequence.is_truncated).count();
        let bytes = size_of::<u32>() * (2 * tokens + sequences.len() * width);
        let (place, [requests, queued_bytes]) = Place::take(status, bytes);
        if requests > *max_queue || requests > 0 && queued_bytes + bytes > QUEUE_BYTES {
            return Err(Error::Busy(requests));
        }
        let (reply, outcome) = oneshot::channel();
        if sequences.is_empty() {
            drop(reply.send(Ok(Vec::new())));
        } else {
            // If the thread is gone, the reply says so.
            drop(jobs.send(Job { sequences, results: Vec::new(), reply, place }));
        }
        // A tuple drops the receiver first. The last handle then waits for no work that nobody wants.
        let mut pending = (outcome, self.clone());
        Ok(async move {
            let (outcome, _) = &mut pending;
            let results = outcome.await.unwrap_or_else(|_| Err(Error::Stopped("its thread ended".into())))?;
            drop(pending);
            Ok(Encoded { results: results.into_iter().map(finish).collect(), tokens, truncated })
        })
    }

    /// What its results mean.
    pub fn task(&self) -> Task {
        self.0.framer.pipeline.task
    }

    /// Its longest input, and its vocabulary.
    pub fn shape(&self) -> EngineLimits {
        self.0.shape
    }

    /// The numbers in a vector, unless a request asks for another count.
    pub fn dimensions(&self) -> usize {
        self.0.framer.pipeline.dimensions.map_or(self.0.width, |kept| kept.min(self.0.width))
    }

    /// The fault that stopped it, if one has.
    pub fn health(&self) -> Result<()> {
        self.0.status.fault.get().map_or(Ok(()), |fault| Err(Error::Stopped(fault.clone())))
    }

    /// Its requests all count as running, since they take turns within each step.
    pub fn activity(&self) -> Activity {
        let Status { requests, encoded_tokens, .. } = &*self.0.status;
        Activity { running: requests.load(SeqCst), prompt_tokens: encoded_tokens.load(SeqCst), ..Activity::default() }
    }

    /// Waits for all other handles to be dropped, and then until the device's memory is free.
    pub fn shut_down(self) {
        drop_last(self.0);
    }
}

impl Embeddings {
    /// Scales a vector to a length of one, unless it has none.
    pub fn normalize(vector: &mut [f32]) {
        let length = vector.iter().map(|&number| f64::from(number).powi(2)).sum::<f64>().sqrt().max(1e-12);
        vector.iter_mut().for_each(|number| *number = (f64::from(*number) / length) as f32);
    }
}

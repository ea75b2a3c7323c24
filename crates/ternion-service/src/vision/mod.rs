//! A model's vision tower as requests use it. The tower has a thread and a back end of its own, so the engine never waits for it,
//! and it is loaded for the first image.

mod picture;
mod recent;
mod worker;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc};

use ternion_engine::{Encoder, ImageRun};
use ternion_image::Image;
use ternion_models::{Run, TowerSpec};
use ternion_text::{Encoded, ImageTokens};

use self::picture::{Picture, ViewFeatures};
use self::recent::Recent;
use crate::thread::ModelThread;
use crate::{Error, Result};

/// In one conversation.
pub const MAX_IMAGES: usize = 1024;
/// The files of all requests that are running or waiting. One request alone may have more.
const MAX_HELD_BYTES: usize = 1 << 30;
/// A prompt is not even written out if its images have more tokens than this, and than the context.
const MOST_COUNTED_TOKENS: usize = 1 << 22;

/// Says whether the image that is being encoded is no longer wanted. See [`ternion_plan::Backend::watch`].
pub type Watch = Box<dyn Fn() -> bool + Send>;
/// Loads the tower. After a failure it is called again for the next image.
pub type Loader = Box<dyn FnMut(Watch) -> Result<Encoder, String> + Send>;

/// A tower that may not have been loaded yet.
pub struct Vision {
    shared: Arc<Shared>,
    thread: Mutex<Option<ModelThread>>,
}

struct Shared {
    spec: TowerSpec,
    /// The pictures that have views to encode. `None` only wakes the thread.
    jobs: mpsc::Sender<Option<Weak<Picture>>>,
    recent: Mutex<Recent>,
    held_bytes: AtomicUsize,
    is_closing: AtomicBool,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Vision {
    /// Starts its thread, which sleeps until there is an image.
    pub fn start(spec: TowerSpec, load: Loader) -> Result<Self> {
        let (jobs, inbox) = mpsc::channel();
        let shared =
            Arc::new(Shared { spec, jobs, recent: Mutex::default(), held_bytes: 0.into(), is_closing: false.into() });
        let its_shared = shared.clone();
        let thread = ModelThread::start("ternion-tower", move || worker::run(&its_shared, load, &inbox))?;
        Ok(Self { shared, thread: Mutex::new(Some(thread)) })
    }

    /// Waits until the tower's memory is free. It comes after the engine has been dropped.
    pub(crate) fn shut_down(&self) {
        self.shared.is_closing.store(true, SeqCst);
        // The thread may have ended already.
        let _ = self.shared.jobs.send(None);
        drop(locked(&self.thread).take());
    }

    pub(crate) fn tokens(&self) -> ImageTokens {
        let markup = self.shared.spec.markup();
        let (placeholder, [before, after]) = (markup.placeholder.clone(), &markup.frame);
        let reserved = vec![markup.cell.clone(), before.clone(), after.clone()];
        ImageTokens { inline: format!("{before}{placeholder}{after}"), placeholder, reserved }
    }

    /// The token that a prompt has for each cell.
    pub(crate) fn cell_token(&self) -> &str {
        &self.shared.spec.markup().cell
    }

    /// See [`TowerSpec::texts`].
    pub(crate) fn texts(&self, image: &Image) -> Vec<String> {
        self.shared.spec.texts(image.size())
    }

    /// The whole prompt, with `cell` for each of its images' cells, and the index at which each run of those starts.
    pub(crate) fn fill(&self, encoded: &Encoded, cell: u32, context: usize) -> Result<(Vec<u32>, Vec<usize>)> {
        let runs = encoded.images.iter().flat_map(|image| self.shared.spec.runs(image.size()));
        let lengths = Vec::from_iter(runs.map(|run| run.cells.area()));
        let length = lengths.iter().copied().chain(encoded.segments.iter().map(Vec::len)).sum();
        if length > context.max(MOST_COUNTED_TOKENS) {
            return Err(ternion_engine::Error::TooLong { prompt: length, context }.into());
        }
        let mut prompt = encoded.segments[0].clone();
        let mut starts = Vec::new();
        for (cells, text) in lengths.into_iter().zip(&encoded.segments[1..]) {
            starts.push(prompt.len());
            prompt.resize(prompt.len() + cells, cell);
            prompt.extend(text);
        }
        Ok((prompt, starts))
    }

    /// What the engine needs for `images`, whose runs have these `starts`. Requests with another `salt` share no features.
    pub(crate) fn runs(&self, images: &[Image], starts: &[usize], salt: Option<&str>) -> Result<Vec<ImageRun>> {
        let held = self.shared.held_bytes.load(SeqCst);
        if held > 0 && held + images.iter().map(|image| image.bytes().len()).sum::<usize>() > MAX_HELD_BYTES {
            return Err(Error::TooManyImageBytes(MAX_HELD_BYTES));
        }
        let spec = &self.shared.spec;
        let of_image = |image: &Image| {
            let picture = Picture::new(self.shared.clone(), image.clone(), salt);
            spec.runs(image.size()).into_iter().map(move |run| (picture.clone(), run))
        };
        let placed = |((picture, Run { view, first, cells }), &start): (_, &usize)| ImageRun {
            tokens: start..start + cells.area(),
            stand_in: spec.stand_in(),
            columns: cells.width,
            features: Arc::new(ViewFeatures { picture, view }),
            first_row: first,
        };
        Ok(images.iter().flat_map(of_image).zip(starts).map(placed).collect())
    }
}

impl Drop for Vision {
    fn drop(&mut self) {
        self.shut_down();
    }
}

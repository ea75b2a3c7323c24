//! The tower's thread. It decodes and encodes one image at a time, which bounds the memory that pixels take.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use ternion_engine::{Encoder, EncoderInput, ImageFailure};
use ternion_image::Image;
use ternion_models::TowerInput;

use super::picture::Picture;
use super::{Loader, Shared, locked};
use crate::thread::fault_of;

pub(super) fn run(shared: &Arc<Shared>, load: Loader, inbox: &Receiver<Option<Weak<Picture>>>) {
    let mut worker = Worker { shared, load, encoder: None, current: Arc::default() };
    for job in inbox.iter().map_while(|job| job) {
        // No strong reference is kept meanwhile, so that the end of its request shows.
        let Some((image, views)) = job.upgrade().map(|it| (it.image.clone(), it.wanted_views())) else { continue };
        locked(&worker.current).clone_from(&job);
        let mut outcome = Ok(());
        let fault = fault_of(|| {
            outcome = worker.encode(&image, &views, &job);
            Ok(())
        });
        if let (Err(failure), Some(picture)) =
            (fault.map_or(outcome, |bug| Err(ImageFailure::Tower(bug))), job.upgrade())
        {
            picture.fail(&failure);
        }
    }
}

struct Worker<'a> {
    shared: &'a Arc<Shared>,
    load: Loader,
    encoder: Option<Encoder>,
    /// What is being encoded.
    current: Arc<Mutex<Weak<Picture>>>,
}

impl Worker<'_> {
    /// Delivers the `wanted` views of `image` a step at a time, so that the engine can begin with the first.
    fn encode(&mut self, image: &Image, wanted: &[usize], picture: &Weak<Picture>) -> Result<(), ImageFailure> {
        if wanted.is_empty() {
            return Ok(());
        }
        let (spec, start) = (&self.shared.spec, Instant::now());
        let views = spec.processor.views(&image.pixels().map_err(|why| ImageFailure::File(why.to_string()))?);
        let mut preparing = start.elapsed();
        let encoder = self.encoder()?;
        let (patches, count) = (views[0].grid().area(), wanted.len());
        let together = (1..=count).take_while(|&views| encoder.takes_together(views, views * patches)).count();
        let mut encoding = Duration::ZERO;
        for step in wanted.chunks(together) {
            let start = Instant::now();
            let inputs = Vec::from_iter(step.iter().map(|&view| spec.input(&views[view])));
            let prepared = Instant::now();
            let features = encoder.encode(&Vec::from_iter(inputs.iter().map(encoder_input)));
            (preparing, encoding) = (preparing + (prepared - start), encoding + prepared.elapsed());
            let Some(picture) = picture.upgrade() else { return Ok(()) };
            let features = features.map_err(|why| ImageFailure::Tower(why.to_string()))?;
            step.iter().zip(features).for_each(|(&view, rows)| picture.deliver(view, Ok(rows.into())));
        }
        tracing::info!("{count} x {patches} patches were prepared in {preparing:.2?}, and encoded in {encoding:.2?}");
        Ok(())
    }

    fn encoder(&mut self) -> Result<&mut Encoder, ImageFailure> {
        let encoder = self.encoder.take().map(Ok).unwrap_or_else(|| {
            let (shared, current) = (self.shared.clone(), self.current.clone());
            (self.load)(Box::new(move || shared.is_closing.load(SeqCst) || locked(&current).strong_count() == 0))
        });
        Ok(self.encoder.insert(encoder.map_err(ImageFailure::Tower)?))
    }
}

fn encoder_input(TowerInput { tokens, types, coordinates, patches }: &TowerInput) -> EncoderInput<'_> {
    EncoderInput { tokens, types, coordinates, patches, ..EncoderInput::default() }
}

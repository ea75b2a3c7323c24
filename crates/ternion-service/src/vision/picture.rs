//! One image of one request, where the engine and the tower's thread meet. It lives as long as that request.

use std::fmt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::task::Poll;

use sha2::{Digest, Sha256};
use ternion_engine::{Features, ImageFailure};
use ternion_image::Image;

use super::{Shared, locked};

pub type Made = Result<Arc<[f32]>, ImageFailure>;

/// What has become of a view.
enum State {
    Unasked,
    Asked,
    Made(Made),
    /// The engine has its rows for as long as it needs them.
    Given(Weak<[f32]>),
}

pub struct Picture {
    pub image: Image,
    shared: Arc<Shared>,
    digest: [u8; 32],
    views: Mutex<Vec<State>>,
}

impl Picture {
    pub(super) fn new(shared: Arc<Shared>, image: Image, salt: Option<&str>) -> Arc<Self> {
        shared.held_bytes.fetch_add(image.bytes().len(), SeqCst);
        let of_salt = salt.map(Sha256::digest).unwrap_or_default();
        let digest = Sha256::new().chain_update(of_salt).chain_update(image.bytes()).finalize().into();
        let views = (0..shared.spec.processor.layout(image.size()).views()).map(|_| State::Unasked).collect();
        Arc::new(Self { image, shared, digest, views: Mutex::new(views) })
    }

    fn digest(&self, view: usize) -> [u8; 32] {
        Sha256::new().chain_update(self.digest).chain_update(view.to_le_bytes()).finalize().into()
    }

    /// The views that the tower is to encode. Another request may have had some encoded since they were asked for.
    pub fn wanted_views(&self) -> Vec<usize> {
        let mut views = locked(&self.views);
        let mut wanted = Vec::new();
        for (view, state) in views.iter_mut().enumerate().filter(|(_, state)| matches!(state, State::Asked)) {
            match locked(&self.shared.recent).get(&self.digest(view)) {
                Some(rows) => *state = State::Made(Ok(rows)),
                None => wanted.push(view),
            }
        }
        wanted
    }

    pub fn deliver(&self, view: usize, made: Made) {
        if let Ok(rows) = &made {
            locked(&self.shared.recent).insert(self.digest(view), rows.clone());
        }
        locked(&self.views)[view] = State::Made(made);
    }

    /// Fails the views that have been asked for.
    pub fn fail(&self, failure: &ImageFailure) {
        for state in locked(&self.views).iter_mut().filter(|state| matches!(state, State::Asked)) {
            *state = State::Made(Err(failure.clone()));
        }
    }

    fn poll(self: &Arc<Self>, view: usize) -> Poll<Made> {
        let mut views = locked(&self.views);
        let at_hand = match &views[view] {
            State::Asked => return Poll::Pending,
            State::Made(made) => Some(made.clone()?),
            State::Given(rows) => rows.upgrade(),
            State::Unasked => None,
        };
        if let Some(rows) = at_hand.or_else(|| locked(&self.shared.recent).get(&self.digest(view))) {
            views[view] = State::Given(Arc::downgrade(&rows));
            return Poll::Ready(Ok(rows));
        }
        // The later views are needed next, and the file is then decoded only once.
        for state in views[view..].iter_mut().filter(|state| !matches!(state, State::Made(_))) {
            *state = State::Asked;
        }
        match self.shared.jobs.send(Some(Arc::downgrade(self))) {
            Ok(()) => Poll::Pending,
            Err(_) => Poll::Ready(Err(ImageFailure::Tower("its thread has ended".into()))),
        }
    }
}

impl Drop for Picture {
    fn drop(&mut self) {
        self.shared.held_bytes.fetch_sub(self.image.bytes().len(), SeqCst);
    }
}

pub struct ViewFeatures {
    pub picture: Arc<Picture>,
    pub view: usize,
}

impl Features for ViewFeatures {
    fn digest(&self) -> [u8; 32] {
        self.picture.digest(self.view)
    }

    fn poll(&self) -> Poll<Made> {
        self.picture.poll(self.view)
    }
}

impl fmt::Debug for ViewFeatures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "view {} of a {:?}", self.view, self.picture.image)
    }
}

//! Fetching a model from the hub: what rules one out first, and reports of progress.

/// The hub knows no model family, and asks these before it downloads any weights.
pub(crate) const CHECKS: ternion_hub::Checks = ternion_hub::Checks {
    config: ternion_models::check_config,
    conversion: ternion_models::check_conversion,
    gguf: ternion_models::check_gguf,
    runs_head: ternion_models::runs_gguf_head,
    mmproj: ternion_models::check_mmproj,
};

/// Likewise, for what may also be a draft head.
pub(crate) const DRAFT_CHECKS: ternion_hub::Checks = ternion_hub::Checks {
    config: ternion_models::check_draft_config,
    gguf: ternion_models::check_draft_gguf,
    ..CHECKS
};

/// How far one file's download has come.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Download {
    /// The file's name in the model.
    pub file: String,
    /// Bytes on disk so far.
    pub done: u64,
    /// The file's size. The download is complete when `done` reaches it.
    pub total: u64,
}

type Listener = Box<dyn FnMut(&Download) + Send>;

/// Passes the hub client's progress to the user's listener, if there is one.
#[derive(Default)]
pub(crate) struct Reporter {
    listener: Option<Listener>,
    current: Download,
}

impl Reporter {
    pub fn to(listener: impl FnMut(&Download) + Send + 'static) -> Self {
        Self { listener: Some(Box::new(listener)), current: Download::default() }
    }
}

impl ternion_hub::Progress for Reporter {
    fn start(&mut self, file: &str, total: u64, done: u64) {
        self.current = Download { file: file.to_owned(), done, total };
        self.advance(done);
    }

    fn advance(&mut self, done: u64) {
        self.current.done = done;
        if let Some(listener) = &mut self.listener {
            listener(&self.current);
        }
    }

    fn finish(&mut self) {}
}

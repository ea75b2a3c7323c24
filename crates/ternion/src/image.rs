//! An image for a model to see.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use ternion_image::MAX_BYTES;

use crate::{Error, Result};

/// A PNG, JPEG, WebP or GIF file of up to 32 MiB and 2^27 pixels. It is decoded only when a model needs it, and clones share it.
///
/// ```no_run
/// use ternion::{Image, Model, Request};
///
/// let mut model = Model::load("HuggingFaceTB/SmolVLM-256M-Instruct")?;
/// let request = Request::chat("What does the sign say?").image(Image::open("sign.png")?);
/// let answer: String = model.generate(&request)?.collect::<Result<_, _>>()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image(pub(crate) ternion_image::Image);

impl Image {
    /// From a file's contents, which tell its format. It refuses one that is damaged, unknown or past the limits.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        ternion_image::Image::new(bytes.into()).map(Self).map_err(Error::invalid)
    }

    /// Likewise, from a file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
        read.map_err(|why| Error::invalid(format!("cannot read {}: {why}", path.display())))?;
        Self::from_bytes(bytes).map_err(|why| Error::invalid(format!("{}: {why}", path.display())))
    }

    /// In pixels, once it is upright.
    pub fn width(&self) -> usize {
        self.0.size().width
    }

    /// Likewise.
    pub fn height(&self) -> usize {
        self.0.size().height
    }
}

//! An image's file: its format, its limits, and its pixels as a viewer would show them.

use std::io::Cursor;
use std::sync::Arc;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};

use crate::{Pixels, Size, damage};

/// Of a file.
pub const MAX_BYTES: usize = 32 << 20;
/// Above a photograph of 108 megapixels. An image of more than four bytes a pixel may have half as many.
pub const MAX_PIXELS: usize = 1 << 27;
/// Of the longer side to the shorter.
pub const MAX_ASPECT_RATIO: usize = 200;

/// Why a file is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Its file is too large.
    #[error("the image's file is over the limit of {} MiB", MAX_BYTES >> 20)]
    TooManyBytes,
    /// It has this size, and may have so many pixels.
    #[error("the image has {0} pixels, and the most is {1}")]
    TooManyPixels(Size, usize),
    /// It has this size.
    #[error("the image has {0} pixels, and one side may be at most {MAX_ASPECT_RATIO} times the other")]
    TooThin(Size),
    /// It is not an image, or is one of another format, which is named if it is known.
    #[error("{}only PNG, JPEG, WebP and GIF images are supported", .0.map_or_else(String::new, |it| format!("this is {it}, and ")))]
    Unsupported(Option<&'static str>),
    /// Its decoder gave this reason.
    #[error("the image is damaged: {0}")]
    Damaged(String),
}

impl From<image::ImageError> for Error {
    fn from(error: image::ImageError) -> Self {
        Self::Damaged(error.to_string())
    }
}

/// A file whose header is sound and within the limits. Of an animation, the first frame counts.
#[derive(Clone, PartialEq, Eq)]
pub struct Image {
    bytes: Arc<[u8]>,
    format: ImageFormat,
    orientation: Orientation,
    size: Size,
}

impl Image {
    /// Reads the header and checks that the file is whole. It allocates no pixels.
    pub fn new(bytes: impl Into<Arc<[u8]>>) -> Result<Self, Error> {
        let bytes = bytes.into();
        if bytes.len() > MAX_BYTES {
            return Err(Error::TooManyBytes);
        }
        let format = format_of(&bytes)?;
        let (orientation, size) = read_header(&mut decoder(&bytes, format)?)?;
        damage::find(&bytes, format).map_or(Ok(()), |damage| Err(Error::Damaged(damage.into())))?;
        Ok(Self { bytes, format, orientation, size })
    }

    /// Once it is upright.
    pub fn size(&self) -> Size {
        self.size
    }

    /// The whole file.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Decodes it, turns it upright, and lays it on white.
    pub fn pixels(&self) -> Result<Pixels, Error> {
        let mut image = DynamicImage::from_decoder(decoder(&self.bytes, self.format)?)?;
        image.apply_orientation(self.orientation);
        if !image.color().has_alpha() {
            return Ok(Pixels::new(self.size, image.into_rgb8().into_raw()));
        }
        let on_white = |&[red, green, blue, alpha]: &[u8; 4]| {
            [red, green, blue].map(|own| 255 - ((u16::from(255 - own) * u16::from(alpha) + 127) / 255) as u8)
        };
        let colours = Vec::from_iter(image.into_rgba8().as_raw().as_chunks().0.iter().map(on_white));
        Ok(Pixels::new(self.size, colours.into_flattened()))
    }
}

impl std::fmt::Debug for Image {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} image of {} pixels", self.format, self.size)
    }
}

/// By the file's contents, since clients often state another.
fn format_of(bytes: &[u8]) -> Result<ImageFormat, Error> {
    const SUPPORTED: [ImageFormat; 4] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];
    match image::guess_format(bytes) {
        Ok(format) if SUPPORTED.contains(&format) => Ok(format),
        Ok(format) => Err(Error::Unsupported(Some(format.to_mime_type()))),
        // Phones save this, and the library does not know it.
        Err(_) => Err(Error::Unsupported((bytes.get(4..11) == Some(b"ftyphei")).then_some("image/heic"))),
    }
}

fn decoder(bytes: &[u8], format: ImageFormat) -> Result<impl ImageDecoder, Error> {
    let mut limits = Limits::default();
    limits.max_alloc = Some(4 * MAX_PIXELS as u64);
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits);
    Ok(reader.into_decoder()?)
}

fn read_header(decoder: &mut impl ImageDecoder) -> Result<(Orientation, Size), Error> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let orientation = decoder.orientation()?;
    let [width, height] = <[u32; 2]>::from(decoder.dimensions()).map(|side| side as usize);
    let is_turned = [Rotate90, Rotate270, Rotate90FlipH, Rotate270FlipH].contains(&orientation);
    let size = if is_turned { Size { width: height, height: width } } else { Size { width, height } };
    let most = if decoder.color_type().bytes_per_pixel() > 4 { MAX_PIXELS / 2 } else { MAX_PIXELS };
    match width.saturating_mul(height) {
        0 => Err(Error::Damaged("it has no pixels".into())),
        pixels if pixels > most => Err(Error::TooManyPixels(size, most)),
        _ if width.max(height) > MAX_ASPECT_RATIO * width.min(height) => Err(Error::TooThin(size)),
        _ => Ok((orientation, size)),
    }
}

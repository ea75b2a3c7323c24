//! Decoded pixels, and their resizing.

use std::fmt;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};

/// In pixels, unless it is said to count patches or tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    /// From left to right.
    pub width: usize,
    /// From top to bottom.
    pub height: usize,
}

impl Size {
    /// One with equal sides.
    pub fn square(side: usize) -> Self {
        Self { width: side, height: side }
    }

    /// The product of its sides.
    pub fn area(self) -> usize {
        self.width * self.height
    }

    /// With `change` applied to each side.
    #[must_use]
    pub fn map(self, change: impl Fn(usize) -> usize) -> Self {
        Self { width: change(self.width), height: change(self.height) }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}", self.width, self.height)
    }
}

/// How pixels are interpolated. Each is widened as it shrinks an image, as Pillow's is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// A triangle.
    Bilinear,
    /// Catmull and Rom's cubic.
    Bicubic,
    /// With three lobes.
    Lanczos,
}

/// Red, green and blue, row after row.
#[derive(Clone, PartialEq, Eq)]
pub struct Pixels {
    size: Size,
    bytes: Vec<u8>,
}

impl Pixels {
    pub(crate) fn new(size: Size, bytes: Vec<u8>) -> Self {
        assert_eq!(bytes.len(), 3 * size.area());
        Self { size, bytes }
    }

    /// Neither side is zero.
    pub fn size(&self) -> Size {
        self.size
    }

    /// Three for each pixel.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Rounds and clips between the two axes, so their order shows at sharp edges. The references take the width first.
    #[must_use]
    pub fn resized(&self, size: Size, filter: Filter) -> Self {
        if size.width == self.size.width || size.height == self.size.height {
            return self.convolved(size, filter);
        }
        self.convolved(Size { width: size.width, ..self.size }, filter).convolved(size, filter)
    }

    fn convolved(&self, size: Size, filter: Filter) -> Self {
        let filter = match filter {
            Filter::Bilinear => FilterType::Bilinear,
            Filter::Bicubic => FilterType::CatmullRom,
            Filter::Lanczos => FilterType::Lanczos3,
        };
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter)).use_alpha(false);
        let mut bytes = vec![0; 3 * size.area()];
        let from = TypedImageRef::<U8x3>::from_buffer(self.size.width as u32, self.size.height as u32, &self.bytes);
        let to = TypedImage::<U8x3>::from_buffer(size.width as u32, size.height as u32, &mut bytes);
        let (from, mut to) = (from.expect("it has its size"), to.expect("it has its size"));
        Resizer::new().resize_typed(&from, &mut to, &options).expect("nothing is cropped");
        Self { size, bytes }
    }
}

impl fmt::Debug for Pixels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} pixels", self.size)
    }
}

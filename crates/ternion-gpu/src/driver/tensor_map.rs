//! What Hopper's copy engine is told about a matrix.

/// A matrix of bytes, and the boxes that it is copied in.
#[derive(Clone, Copy, Debug)]
pub struct Boxes {
    /// Where the matrix starts, from a pointer. This, `pitch` and `box_bytes` are multiples of 16.
    pub offset: u64,
    /// From one row to the next.
    pub pitch: usize,
    pub row_bytes: usize,
    pub rows: usize,
    /// Boxes of 128 bytes are swizzled.
    pub box_bytes: usize,
    pub box_rows: usize,
}

/// The driver's encoding of [`Boxes`].
#[derive(Clone, Copy, Debug)]
pub struct TensorMap(pub [u8; 128]);

impl TensorMap {
    /// Where the driver writes one, and where a kernel takes one.
    pub const ALIGNMENT: usize = 64;
}

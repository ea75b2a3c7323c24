//! The size at which a tower sees an image. The arithmetic is that of transformers' processors, down to its rounding, since it
//! decides a prompt's tokens.

use crate::{MAX_ASPECT_RATIO, Size};

/// SmolVLM's processor never makes a side longer than this before it cuts tiles.
const LONGEST_TILED_SIDE: usize = 4096;

/// A rule for it. A *cell* is the square of pixels that becomes one token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant's text describes its fields")]
pub enum Sizing {
    /// Every image is stretched to a square of this `side`.
    Square { side: usize },
    /// The nearest whole cells, scaled if they would be fewer than `least` pixels or more than `most`.
    Area { least: usize, most: usize },
    /// Scaled up or down, to as many whole cells as it can be within so many `cells`.
    Filling { cells: usize },
    /// Shrunk until no side is over `longest`, and then stretched to whole cells.
    Within { longest: usize },
    /// Scaled until its longer side is `longest`, and then stretched to whole tiles of this `side`. If those are several, a
    /// thumbnail of the whole follows them.
    Tiles { longest: usize, side: usize },
}

/// The *views* of one image, each of which the tower encodes by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The size of each.
    pub view: Size,
    /// How many tiles there are across and down, if the image is cut into some.
    pub tiles: Option<Size>,
    /// The size that it is given first, if it is resized twice.
    pub(crate) between: Option<Size>,
}

impl Layout {
    /// The tiles, row after row, and then the whole image.
    pub fn views(self) -> usize {
        self.tiles.map_or(0, Size::area) + 1
    }

    /// What the tiles cover, or else the one view.
    pub(crate) fn whole(self) -> Size {
        let tiles = self.tiles.unwrap_or(Size::square(1));
        Size { width: tiles.width * self.view.width, height: tiles.height * self.view.height }
    }
}

impl Sizing {
    /// For an image of this `size`, which is within the limits, and cells whose side is `cell`.
    pub fn layout(self, size: Size, cell: usize) -> Layout {
        let view = match self {
            Self::Square { side } => Size::square(side),
            Self::Area { least, most } => within_area(size, cell, least, most),
            Self::Filling { cells } => filling(size, cell, cells),
            Self::Within { longest } => {
                let ratio = (size.width.max(size.height) as f64 / longest as f64).max(1.0);
                size.map(|side| ((side as f64 / ratio) as usize).max(1).next_multiple_of(cell))
            }
            Self::Tiles { longest, side } => return tiled(size, longest, side),
        };
        Layout { view, tiles: None, between: None }
    }

    /// The nearest rule under which an image has at most so many `cells`, or as few as the tower allows.
    #[must_use]
    pub fn limited_to(self, cells: usize, cell: usize) -> Self {
        match self {
            Self::Square { .. } => self,
            Self::Area { least, most } => {
                let most = most.min(cells.saturating_mul(cell * cell));
                Self::Area { least: least.min(most), most }
            }
            Self::Filling { cells: own } => Self::Filling { cells: own.min(cells) },
            Self::Within { longest } => Self::Within { longest: longest.min(cells.isqrt() * cell) },
            Self::Tiles { longest, side } => {
                let across = (cells / (side / cell).pow(2)).saturating_sub(1).isqrt().max(1);
                Self::Tiles { longest: longest.min(across.saturating_mul(side)), side }
            }
        }
    }

    /// No view has more cells.
    pub fn most_cells(self, cell: usize) -> usize {
        match self {
            Self::Square { side } | Self::Tiles { side, .. } | Self::Within { longest: side } => {
                side.div_ceil(cell).pow(2)
            }
            Self::Filling { cells } => cells,
            Self::Area { least, most } => {
                // Sides are rounded up to reach the least area, and a thin image is never less than a cell wide.
                let [least, most] = [least, most].map(|pixels| pixels.div_ceil(cell * cell));
                let longest = |cells: usize| (cells * MAX_ASPECT_RATIO).isqrt() + 1;
                most.max(longest(most)).max(least + longest(least) + least.isqrt() + 2)
            }
        }
    }
}

fn within_area(size: Size, cell: usize, least: usize, most: usize) -> Size {
    let cells = |side: f64| side / cell as f64;
    let nearest = size.map(|side| cells(side as f64).round_ties_even() as usize * cell);
    if nearest.area() > most {
        let shrinking = (size.area() as f64 / most as f64).sqrt();
        size.map(|side| (cells(side as f64 / shrinking) as usize).max(1) * cell)
    } else if nearest.area() < least {
        let growth = (least as f64 / size.area() as f64).sqrt();
        size.map(|side| cells(side as f64 * growth).ceil() as usize * cell)
    } else {
        nearest
    }
}

fn filling(size: Size, cell: usize, most: usize) -> Size {
    let factor = ((most * cell * cell) as f64 / size.area() as f64).sqrt();
    let cells = match size.map(|side| (factor * side as f64 / cell as f64) as usize) {
        Size { height: 0, .. } => Size { width: (size.width / size.height).clamp(1, most), height: 1 },
        Size { width: 0, .. } => Size { width: 1, height: (size.height / size.width).clamp(1, most) },
        cells => cells,
    };
    cells.map(|cells| cells * cell)
}

fn tiled(size: Size, longest: usize, side: usize) -> Layout {
    let mut between =
        with_longer_side(size, longest).map(|it| if it == longest { it } else { it.next_multiple_of(2).max(1) });
    if between.width.max(between.height) > LONGEST_TILED_SIDE {
        between = with_longer_side(between, LONGEST_TILED_SIDE).map(|it| it.max(1));
    }
    let longer = between.width.max(between.height).next_multiple_of(side);
    let tiles = with_longer_side(between, longer).map(|it| it.div_ceil(side).max(1));
    Layout { view: Size::square(side), tiles: Some(tiles).filter(|it| it.area() > 1), between: Some(between) }
}

/// The other is rounded down.
fn with_longer_side(Size { width, height }: Size, longer: usize) -> Size {
    let aspect = width as f64 / height as f64;
    if width >= height {
        Size { width: longer, height: (longer as f64 / aspect) as usize }
    } else {
        Size { width: (longer as f64 * aspect) as usize, height: longer }
    }
}

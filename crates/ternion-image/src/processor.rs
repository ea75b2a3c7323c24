//! From pixels to the rows that a tower takes.

use std::sync::Arc;

use crate::{Filter, Layout, Pixels, Size, Sizing};

/// How one model wants its images.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Processor {
    /// The size of their views, which is in whole cells.
    pub sizing: Sizing,
    /// How they get to it.
    pub filter: Filter,
    /// The side of a *patch*, which is one row of the tower's input.
    pub patch: usize,
    /// The patches along each side of a cell.
    pub merge: usize,
    /// For each colour, what its byte is multiplied by, and what is then added.
    pub scalings: [[f32; 2]; 3],
}

/// A tile, or a whole image.
#[derive(Clone, Debug)]
pub struct View {
    processor: Processor,
    pixels: Arc<Pixels>,
    /// Its first row and column in those.
    corner: [usize; 2],
    size: Size,
}

impl Processor {
    /// The side of a cell, in pixels.
    pub fn cell(self) -> usize {
        self.patch * self.merge
    }

    /// The numbers in a patch.
    pub fn patch_width(self) -> usize {
        3 * self.patch * self.patch
    }

    /// No view has more.
    pub fn most_cells(self) -> usize {
        self.sizing.most_cells(self.cell())
    }

    /// Likewise.
    pub fn most_patches(self) -> usize {
        self.most_cells() * self.merge * self.merge
    }

    /// See [`Sizing::limited_to`].
    #[must_use]
    pub fn limited_to(self, cells: usize) -> Self {
        Self { sizing: self.sizing.limited_to(cells, self.cell()), ..self }
    }

    /// That of an image of this size.
    pub fn layout(self, size: Size) -> Layout {
        self.sizing.layout(size, self.cell())
    }

    /// In the order of their layout. They keep bytes, and so are small until their patches are asked for.
    pub fn views(self, pixels: &Pixels) -> Vec<View> {
        let layout @ Layout { view: size, tiles, between } = self.layout(pixels.size());
        let between = between.map(|size| pixels.resized(size, self.filter));
        let whole = Arc::new(between.as_ref().unwrap_or(pixels).resized(layout.whole(), self.filter));
        let view = |pixels, corner| View { processor: self, pixels, corner, size };
        let Some(tiles) = tiles else { return vec![view(whole, [0; 2])] };
        let tile = |index| view(whole.clone(), [index / tiles.width * size.height, index % tiles.width * size.width]);
        (0..tiles.area()).map(tile).chain([view(Arc::new(whole.resized(size, self.filter)), [0; 2])]).collect()
    }
}

impl View {
    /// Its patches across and down.
    pub fn grid(&self) -> Size {
        self.size.map(|side| side / self.processor.patch)
    }

    /// The row and the column of each patch. Cells go row after row, and so do the patches within each. Merging a cell's patches
    /// then joins neighbouring rows, whichever order the reference has them in.
    pub fn places(&self) -> impl Iterator<Item = [usize; 2]> + Clone + use<> {
        let (merge, grid) = (self.processor.merge, self.grid());
        (0..grid.area()).map(move |index| {
            let (cell, within, across) = (index / (merge * merge), index % (merge * merge), grid.width / merge);
            [cell / across * merge + within / merge, cell % across * merge + within % merge]
        })
    }

    /// Adds the numbers of the patch at this place: its pixels row after row, each with its three colours.
    pub fn write_patch(&self, [row, column]: [usize; 2], numbers: &mut Vec<f32>) {
        let Processor { patch, scalings, .. } = self.processor;
        let (pixels, _) = self.pixels.bytes().as_chunks::<3>();
        for y in (self.corner[0] + row * patch..).take(patch) {
            let line = &pixels[y * self.pixels.size().width + self.corner[1] + column * patch..][..patch];
            let start = numbers.len();
            numbers.extend(line.as_flattened().iter().map(|&byte| f32::from(byte)));
            for pixel in numbers[start..].as_chunks_mut::<3>().0 {
                *pixel = [0, 1, 2].map(|it| pixel[it] * scalings[it][0] + scalings[it][1]);
            }
        }
    }
}

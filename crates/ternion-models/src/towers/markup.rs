//! How a prompt spells an image.

use ternion_image::Layout;

/// The special tokens of one model. A chat template writes a placeholder, which its processor replaces.
#[derive(Clone, Debug, Default)]
pub struct Markup {
    /// The token that a template writes for an image.
    pub placeholder: String,
    /// What the family's own template puts before and after that.
    pub frame: [String; 2],
    /// The token that the prompt has for each cell.
    pub cell: String,
    /// What the processor puts before and after the cells of the whole image.
    pub(super) ends: [String; 2],
    /// Set if it puts this between their rows.
    pub(super) row_break: Option<String>,
    /// What it puts before the tile in this row and column, which count from one.
    pub(super) tile: Option<fn([usize; 2]) -> String>,
}

impl Markup {
    /// One whose placeholder is repeated for each cell.
    pub(super) fn repeating(token: String) -> Self {
        Self { placeholder: token.clone(), cell: token, ..Self::default() }
    }

    /// The texts before, between and after the runs of an image's cells, whose views have so many `rows` of them.
    pub(super) fn texts(&self, layout: Layout, rows: usize) -> Vec<String> {
        let mut texts = Vec::new();
        let mut line_ends = String::new();
        if let Some((tiles, name)) = layout.tiles.zip(self.tile) {
            for index in 0..tiles.area() {
                let line_end = if index > 0 && index % tiles.width == 0 { "\n" } else { "" };
                texts.push(line_end.to_owned() + &name([index / tiles.width + 1, index % tiles.width + 1]));
            }
            line_ends = "\n\n".into();
        }
        texts.push(line_ends + &self.ends[0]);
        texts.extend(self.row_break.iter().cycle().take(rows - 1).cloned());
        texts.push(self.ends[1].clone());
        texts
    }
}

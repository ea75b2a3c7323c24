//! The sizes that images are given, against those of transformers' processors.

use ternion_image::{MAX_ASPECT_RATIO, Size, Sizing};

/// With the settings of published models, and the sides of their cells.
const RULES: [(Sizing, usize); 4] = [
    (Sizing::Area { least: 65_536, most: 4_194_304 }, 32),
    (Sizing::Filling { cells: 280 }, 48),
    (Sizing::Within { longest: 1540 }, 28),
    (Sizing::Tiles { longest: 2048, side: 512 }, 64),
];

#[test]
fn each_rule_gives_the_references_size() {
    let rows: Vec<[[usize; 2]; 5]> = serde_json::from_str(include_str!("data/layouts.json")).unwrap();
    assert!(rows.len() > 100);
    for [[width, height], expected @ ..] in rows {
        let got = RULES.map(|(sizing, cell)| {
            let layout = sizing.layout(Size { width, height }, cell);
            let tiles = layout.tiles.unwrap_or(Size::square(1));
            [tiles.width * layout.view.width, tiles.height * layout.view.height]
        });
        assert_eq!(got, expected, "{width} x {height}");
    }
}

#[test]
fn a_view_is_whole_cells_and_no_more_than_the_most() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..50_000 {
        let (bits, ratio) = (random.usize(1..12), [2, MAX_ASPECT_RATIO][random.usize(..2)]);
        let shorter = random.usize(1..1 << bits);
        let longer = random.usize(shorter..=shorter * ratio);
        let size = if random.bool() {
            Size { width: shorter, height: longer }
        } else {
            Size { width: longer, height: shorter }
        };
        let (cell, cells) = (random.usize(1..50), random.usize(1..300));
        let rules = [
            Sizing::Area { least: random.usize(1..=cells * cell * cell), most: cells * cell * cell },
            Sizing::Filling { cells },
            Sizing::Within { longest: random.usize(1..2000) },
            Sizing::Tiles { longest: random.usize(1..5000), side: 8 * cell },
        ];
        for sizing in rules {
            let view = sizing.layout(size, cell).view;
            assert_eq!(view.map(|side| side % cell), Size::square(0), "{sizing:?} of {size} in {cell}");
            assert!(
                (1..=sizing.most_cells(cell)).contains(&(view.area() / (cell * cell))),
                "{sizing:?} of {size} in {cell}: {view}"
            );
        }
    }
}

//! Files as users save them, damaged ones, and those past the limits.

use std::path::Path;

use ternion_image::{Error, Filter, Image, MAX_BYTES, Pixels, Size};

/// Top left, top right, bottom left and bottom right.
const QUARTERS: [[u8; 3]; 4] = [[200, 30, 30], [30, 160, 60], [40, 60, 220], [255, 255, 255]];

fn read(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)).unwrap()
}

fn decode(bytes: &[u8]) -> Result<Pixels, Error> {
    Image::new(bytes)?.pixels()
}

/// Each file that shows the quarters, with its name.
fn quarters() -> Vec<(String, Vec<u8>)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/quarters").read_dir().unwrap();
    let mut names = Vec::from_iter(folder.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    assert!(names.len() > 20);
    names.iter().map(|name| (name.clone(), read(&format!("quarters/{name}")))).collect()
}

#[test]
fn every_way_to_save_a_picture_shows_the_same() {
    for (name, bytes) in quarters() {
        let image = Image::new(bytes).unwrap();
        let pixels = image.pixels().unwrap();
        assert_eq!([image.size(), pixels.size()], [Size { width: 48, height: 32 }; 2], "{name}");
        for (quarter, colour) in QUARTERS.into_iter().enumerate() {
            let expected = if name.starts_with("grey") { [colour[0]; 3] } else { colour };
            let got = pixels.bytes().as_chunks::<3>().0[(8 + quarter / 2 * 16) * 48 + 12 + quarter % 2 * 24];
            let allowed = if name.ends_with("png") || name.ends_with("gif") { 0 } else { 5 };
            assert!(
                got.iter().zip(expected).all(|(got, it)| got.abs_diff(it) <= allowed),
                "{name}: {got:?} for {expected:?}"
            );
        }
    }
}

#[test]
fn resizing_is_within_a_level_of_pillows_for_each_axis() {
    let source = decode(&read("scene.png")).unwrap();
    for (name, filter) in [("bilinear", Filter::Bilinear), ("bicubic", Filter::Bicubic), ("lanczos", Filter::Lanczos)] {
        let expected = decode(&read(&format!("scene-{name}.png"))).unwrap();
        let got = source.resized(expected.size(), filter);
        let errors = Vec::from_iter(got.bytes().iter().zip(expected.bytes()).map(|(got, it)| got.abs_diff(*it)));
        assert!(errors.iter().all(|&error| error <= 2), "{name}: {:?}", errors.iter().max());
        assert!(errors.iter().filter(|&&error| error > 0).count() < errors.len() / 50, "{name}");
    }
    assert_eq!(source.resized(source.size(), Filter::Lanczos), source);
}

#[test]
fn a_file_that_is_cut_short_is_refused_unless_its_picture_is_whole() {
    for (name, bytes) in quarters() {
        let whole = decode(&bytes).unwrap();
        for length in (0..bytes.len()).step_by(7) {
            let accepted = Image::new(&bytes[..length]).ok();
            assert!(accepted.is_none_or(|it| it.pixels().as_ref() == Ok(&whole)), "{name}, cut at {length}");
        }
        // Some cameras append a video.
        assert_eq!(decode(&[&bytes[..], &[0xff, 0xda, 7, 7]].concat()), Ok(whole), "{name}");
    }
}

#[test]
fn damage_never_panics() {
    let mut random = fastrand::Rng::with_seed(1);
    for (name, whole) in quarters() {
        for _ in 0..60 {
            let mut bytes = whole.clone();
            (0..random.usize(1..4)).for_each(|_| bytes[random.usize(..whole.len())] = random.u8(..));
            // A damaged size may be a large one, which would only take long.
            let Some(image) = Image::new(bytes).ok().filter(|it| it.size().area() < 1 << 16) else { continue };
            assert!(image.pixels().ok().is_none_or(|pixels| pixels.size() == image.size()), "{name}");
        }
    }
}

#[test]
fn a_refusal_comes_from_the_header_and_names_its_cause() {
    let refusal = |bytes: &[u8]| Image::new(bytes).unwrap_err().to_string();
    let gif_of = |width: u16, height: u16| {
        let mut bytes = read("quarters/clear.gif");
        bytes[6..10].copy_from_slice([width, height].map(u16::to_le_bytes).as_flattened());
        bytes
    };
    assert_eq!(Image::new(gif_of(12_000, 9000)).unwrap().size(), Size { width: 12_000, height: 9000 });
    assert_eq!(refusal(&gif_of(60_000, 60_000)), "the image has 60000 x 60000 pixels, and the most is 134217728");
    assert_eq!(
        refusal(&gif_of(40, 9000)),
        "the image has 40 x 9000 pixels, and one side may be at most 200 times the other"
    );
    assert_eq!(refusal(&vec![0; MAX_BYTES + 1]), "the image's file is over the limit of 32 MiB");
    let mut flipped = read("scene.png");
    flipped[200] ^= 1;
    assert_eq!(refusal(&flipped), "the image is damaged: its pixels do not match their checksum");
    assert_eq!(refusal(b"<svg/>"), "only PNG, JPEG, WebP and GIF images are supported");
    assert!(refusal(b"II*\0\x08\0\0\0").starts_with("this is image/tiff, and only"));
    assert!(refusal(b"\0\0\0\x18ftypheic\0\0\0\0").starts_with("this is image/heic, and only"));
}

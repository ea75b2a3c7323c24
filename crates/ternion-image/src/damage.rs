//! The damage that a file's structure shows. It is found as a request arrives, and so before an answer has begun to stream.

use image::ImageFormat;

const CUT_SHORT: &str = "the file ends before its picture does";

/// What is wrong with a file whose header is sound.
pub fn find(file: &[u8], format: ImageFormat) -> Option<&'static str> {
    let is_whole = if format == ImageFormat::Png {
        return of_png(file);
    } else if format == ImageFormat::Jpeg {
        jpeg_has_end(file)
    } else if format == ImageFormat::Gif {
        after_first_frame(file).is_some()
    } else {
        // WebP states the length of what follows its first eight bytes.
        file[4..].first_chunk().is_some_and(|&length| u32::from_le_bytes(length) as usize <= file.len() - 8)
    };
    (!is_whole).then_some(CUT_SHORT)
}

/// A chunk is its length, its name, its data and a checksum. Some other chunk follows the last one of pixels.
fn of_png(file: &[u8]) -> Option<&'static str> {
    let mut rest = &file[8..];
    let mut has_pixels = false;
    while let Some((&length, chunk)) = rest.split_first_chunk() {
        let is_of_pixels = chunk.starts_with(b"IDAT");
        if has_pixels && !is_of_pixels && chunk.len() >= 4 {
            return None;
        }
        let Some((covered, after)) = chunk.split_at_checked(4 + u32::from_be_bytes(length) as usize) else { break };
        let Some((&checksum, after)) = after.split_first_chunk() else { break };
        if is_of_pixels && crc32fast::hash(covered) != u32::from_be_bytes(checksum) {
            return Some("its pixels do not match their checksum");
        }
        has_pixels |= is_of_pixels;
        rest = after;
    }
    Some(CUT_SHORT)
}

/// Whether an end marker follows the first scan. Without one, the decoder would fill the rest with grey and report nothing.
fn jpeg_has_end(mut jpeg: &[u8]) -> bool {
    const SCAN: u8 = 0xda;
    const END: u8 = 0xd9;
    // Whole segments are skipped, since one may hold a thumbnail with markers of its own.
    while !jpeg.is_empty() {
        let skipped = match *jpeg {
            [0xff, SCAN, ..] => return jpeg.windows(2).any(|pair| pair == [0xff, END]),
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => 2 + usize::from(u16::from_be_bytes([high, low])),
            _ => 1,
        };
        jpeg = jpeg.get(skipped..).unwrap_or_default();
    }
    false
}

/// A GIF's extensions and frames each have a header, and then runs of bytes that start with their lengths. An empty run is the last.
fn after_first_frame(gif: &[u8]) -> Option<&[u8]> {
    const FRAME: u8 = b',';
    let palette = |flags: u8| if flags & 0x80 == 0 { 0 } else { 6 << (flags & 7) };
    let mut rest = gif.get(13 + palette(*gif.get(10)?)..)?;
    loop {
        let is_frame = *rest.first()? == FRAME;
        rest = rest.get(if is_frame { 11 + palette(*rest.get(9)?) } else { 2 }..)?;
        while let length @ 1.. = usize::from(*rest.first()?) {
            rest = rest.get(1 + length..)?;
        }
        rest = &rest[1..];
        if is_frame {
            return Some(rest);
        }
    }
}

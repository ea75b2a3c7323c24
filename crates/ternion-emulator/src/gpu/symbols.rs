//! Finds a kernel's name in a loaded code object, which begins with its own ELF header.

use std::ffi::CStr;

const PT_DYNAMIC: u64 = 2;
const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;

/// A little-endian integer.
pub fn field(image: &[u8], offset: u64, bytes: usize) -> Option<u64> {
    let bytes = image.get(offset as usize..)?.get(..bytes)?;
    Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

/// The kernel whose descriptor is at this offset of the image.
pub fn kernel_name(image: &[u8], descriptor: u64) -> Option<&str> {
    if !image.starts_with(b"\x7fELF") {
        return None;
    }
    let field = |offset, bytes| field(image, offset, bytes);
    let table = |start: u64, count: u64, stride: u64| (0..count).map(move |index| start + index * stride);

    let segment = table(field(32, 8)?, field(56, 2)?, 56).find(|&header| field(header, 4) == Some(PT_DYNAMIC))?;
    let dynamic = table(field(segment + 16, 8)?, field(segment + 40, 8)? / 16, 16);
    let tagged = |tag| field(dynamic.clone().find(|&entry| field(entry, 8) == Some(tag))? + 8, 8);
    let symbol_count = field(tagged(DT_HASH)? + 4, 4)?;
    let mut symbols = table(tagged(DT_SYMTAB)?, symbol_count, 24);
    let symbol = symbols.find(|&symbol| field(symbol + 8, 8) == Some(descriptor))?;
    let name = image.get((tagged(DT_STRTAB)? + field(symbol, 4)?) as usize..)?;
    CStr::from_bytes_until_nul(name).ok()?.to_str().ok()?.strip_suffix(".kd")
}

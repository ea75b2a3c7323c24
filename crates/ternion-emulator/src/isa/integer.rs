//! Integer helpers. They select rather than branch, so that loops over lanes vectorize.

#[inline(always)]
pub fn dot<const BITS: u32>(a: u32, b: u32, mut sum: i32, signed: [bool; 4]) -> i32 {
    for index in 0..32 / BITS {
        let product = element::<BITS>(a, index, signed[0]) * element::<BITS>(b, index, signed[1]);
        sum = sum.wrapping_add(product);
    }
    sum
}

/// One of the integers that are packed in a word.
#[inline(always)]
pub fn element<const BITS: u32>(word: u32, index: u32, signed: bool) -> i32 {
    (word << (32 - BITS - BITS * index)) as i32 >> (32 - BITS) & if signed { -1 } else { ones(BITS) as i32 }
}

/// Each byte of `selectors` picks one of the eight bytes, the sign of one of the four halves, or a constant.
#[inline(always)]
pub fn permute_bytes(high: u32, low: u32, selectors: u32) -> u32 {
    let mut result = 0;
    for shift in [0, 8, 16, 24] {
        let selector = selectors >> shift & 255;
        let byte = (if selector & 4 == 0 { low } else { high }) >> (8 * (selector & 3)) & 255;
        let sign = (if selector & 2 == 0 { low } else { high }) >> (15 + 16 * (selector & 1)) & 1;
        let fill = if selector < 12 { sign } else { u32::from(selector > 12) };
        result |= (if selector < 8 { byte } else { fill * 255 }) << shift;
    }
    result
}

#[inline(always)]
pub fn add_carrying(a: u32, b: u32, carry: bool) -> (u32, bool) {
    let sum = a.wrapping_add(b).wrapping_add(carry.into());
    (sum, (a & b | (a | b) & !sum) >> 31 == 1)
}

#[inline(always)]
pub fn sub_borrowing(a: u32, b: u32, borrow: bool) -> (u32, bool) {
    let (difference, carry) = add_carrying(a, !b, !borrow);
    (difference, !carry)
}

#[inline(always)]
pub fn with_carry(sum: u64, addend: u64) -> (u64, bool) {
    (sum, sum < addend)
}

/// The sum, and its 65th bit.
#[inline(always)]
pub fn with_sign(a: i64, b: i64) -> (i64, bool) {
    (a.wrapping_add(b), a.saturating_add(b) < 0)
}

#[inline(always)]
pub fn leading_sign_bits(a: i32) -> u32 {
    if a == 0 || a == -1 { u32::MAX } else { (a ^ a >> 31).leading_zeros() }
}

/// The low `width` bits as a signed number.
#[inline(always)]
pub fn sign_extend(a: i32, width: u32) -> i32 {
    if width == 0 { 0 } else { a.wrapping_shl(32 - width).wrapping_shr(32 - width) }
}

#[inline(always)]
pub fn count_below(mask: u32, lane: u32) -> u32 {
    (if lane < 32 { mask & ones(lane) } else { mask }).count_ones()
}

#[inline(always)]
pub fn ones(count: u32) -> u32 {
    1u32.wrapping_shl(count) - 1
}

#[inline(always)]
pub fn join(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline(always)]
pub fn unsigned_product(a: u32, b: u32) -> u64 {
    u64::from(a) * u64::from(b)
}

#[inline(always)]
pub fn signed_product(a: i32, b: i32) -> i64 {
    i64::from(a) * i64::from(b)
}

#[inline(always)]
pub fn u24(a: u32) -> u32 {
    a & ones(24)
}

#[inline(always)]
pub fn i24(a: i32) -> i32 {
    sign_extend(a, 24)
}

#[inline(always)]
pub fn mad16(a: u16, b: u16, c: u16) -> u16 {
    a.wrapping_mul(b).wrapping_add(c)
}

#[inline(always)]
pub fn median<T: Ord + Copy>(a: T, b: T, c: T) -> T {
    a.min(b).max(a.max(b).min(c))
}

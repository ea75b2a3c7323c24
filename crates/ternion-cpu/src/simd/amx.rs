//! Intel's matrix unit: eight registers, the *tiles*, of up to 16 rows by 64 bytes. Rust has no stable intrinsics for it.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::marker::PhantomData;

use super::avx512::Avx512;

/// The most rows in a tile.
pub const TILE_ROWS: usize = 16;

/// Proves that this process may use AMX's int8 and bf16 products.
#[derive(Clone, Copy)]
pub struct Amx(pub(super) Avx512);

impl Amx {
    /// Linux must be asked, because the tiles make each signal's frame 8 KB larger. Other systems are not known to work.
    pub(super) fn is_granted() -> bool {
        const BF16_TILES_AND_INT8: u32 = 0b1101 << 22;
        #[cfg(target_os = "linux")]
        let ask = || {
            const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
            const XFEATURE_XTILEDATA: libc::c_long = 18;
            // SAFETY: the request takes no pointer.
            unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
        };
        #[cfg(not(target_os = "linux"))]
        let ask = || false;
        __cpuid_count(7, 0).edx & BF16_TILES_AND_INT8 == BF16_TILES_AND_INT8 && ask()
    }

    /// The vector instructions that come with it.
    pub fn simd(self) -> Avx512 {
        self.0
    }

    /// Takes this thread's tiles, which have no shapes yet.
    pub fn tiles(self) -> Tiles {
        Tiles { shapes: [(0, 0); 8], this_thread: PhantomData }
    }
}

/// A tile's rows, and the bytes in each. With no rows, it may not be used.
pub type TileShape = (usize, usize);

/// A thread's tiles, which it may hold only once at a time.
pub struct Tiles {
    shapes: [TileShape; 8],
    this_thread: PhantomData<*mut ()>,
}

impl Tiles {
    /// A change of shapes is slow, and clears every tile.
    #[inline(always)]
    pub fn shape(&mut self, shapes: [TileShape; 8]) {
        if shapes == std::mem::replace(&mut self.shapes, shapes) {
            return;
        }
        let mut config = [0u8; 64];
        config[0] = 1;
        for (tile, (rows, bytes)) in shapes.into_iter().enumerate().filter(|(_, (rows, _))| *rows > 0) {
            assert!(rows <= TILE_ROWS && (1..=64).contains(&bytes));
            (config[16 + 2 * tile], config[48 + tile]) = (bytes as u8, rows as u8);
        }
        // SAFETY: an `Amx` made `self`, and the shapes are within the first palette's limits.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(readonly, nostack, preserves_flags)) };
    }

    /// # Safety
    /// The tile must have rows, each of which can be read `stride` bytes after the last.
    #[inline(always)]
    pub unsafe fn load<const TILE: u8>(&mut self, from: *const impl Sized, stride: usize) {
        // SAFETY: the caller vouches for it.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {}]", const TILE, in(reg) from, in(reg) stride, options(readonly, nostack, preserves_flags));
        }
    }

    /// Like [`Self::load`], for rows that should not stay in the first-level cache.
    ///
    /// # Safety
    /// As for [`Self::load`].
    #[inline(always)]
    pub unsafe fn stream<const TILE: u8>(&mut self, from: *const impl Sized, stride: usize) {
        // SAFETY: the caller vouches for it.
        unsafe {
            asm!("tileloaddt1 tmm{}, [{} + {}]", const TILE, in(reg) from, in(reg) stride, options(readonly, nostack, preserves_flags));
        }
    }

    /// # Safety
    /// The tile must have rows, each of which can be written `stride` bytes after the last.
    #[inline(always)]
    pub unsafe fn store<const TILE: u8>(&mut self, to: *mut impl Sized, stride: usize) {
        // SAFETY: the caller vouches for it.
        unsafe {
            asm!("tilestored [{} + {}], tmm{}", in(reg) to, in(reg) stride, const TILE, options(nostack, preserves_flags));
        }
    }

    /// # Safety
    /// The tile must have rows.
    #[inline(always)]
    pub unsafe fn clear<const TILE: u8>(&mut self) {
        // SAFETY: the caller vouches for it.
        unsafe { asm!("tilezero tmm{}", const TILE, options(nomem, nostack, preserves_flags)) };
    }

    /// Does [`super::Simd::dot`] for each row of `X`, with every row of `CODES` in turn.
    ///
    /// # Safety
    /// The three tiles must differ. `SUMS` must have the rows of `X` and the width of `CODES`, which must have a row for
    /// each word of `X`.
    #[inline(always)]
    pub unsafe fn dot<const SUMS: u8, const X: u8, const CODES: u8>(&mut self) {
        // SAFETY: the caller vouches for it.
        unsafe {
            asm!("tdpbsud tmm{}, tmm{}, tmm{}", const SUMS, const X, const CODES, options(nomem, nostack, preserves_flags));
        }
    }

    /// Likewise, for [`super::Simd::dot_pairs`].
    ///
    /// # Safety
    /// As for [`Self::dot`].
    #[inline(always)]
    pub unsafe fn dot_pairs<const SUMS: u8, const X: u8, const PAIRS: u8>(&mut self) {
        // SAFETY: the caller vouches for it.
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const X, const PAIRS, options(nomem, nostack, preserves_flags));
        }
    }
}

impl Drop for Tiles {
    /// Tiles in use slow each switch of threads, and keep the core from its deepest sleep.
    fn drop(&mut self) {
        // SAFETY: an `Amx` made `self`.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
    }
}

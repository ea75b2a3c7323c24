//! A workgroup's LDS, and the detection of races in it.
//!
//! Between two barriers, no wave may read a byte that another writes. Each byte has marks for how it has been accessed
//! since the last barrier, so a race is found whichever of the two waves runs first. Two plain writes are not taken for
//! one, since kernels let several waves write the same value.

use super::wave::POISON;

/// Each is its bit in a byte's marks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Read = 1,
    Write = 2,
    Atomic = 4,
}

/// The running wave's marks are the low bits of a byte. Those of the waves that ran before it are so much higher.
const OTHERS: u8 = 4;

impl Access {
    /// The marks that it races with.
    fn conflicts(self) -> u8 {
        let kinds = match self {
            Self::Read => Self::Write as u8 | Self::Atomic as u8,
            Self::Write => Self::Read as u8 | Self::Atomic as u8,
            Self::Atomic => Self::Read as u8 | Self::Write as u8,
        };
        kinds << OTHERS
    }

    fn participle(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "written",
            Self::Atomic => "updated atomically",
        }
    }
}

#[derive(Default)]
pub struct Lds {
    words: Vec<u32>,
    /// One for each byte.
    marks: Vec<u8>,
}

impl Lds {
    /// Makes it so many bytes of poison.
    pub fn reset(&mut self, bytes: usize) {
        self.words.clear();
        self.words.resize(bytes.div_ceil(4), POISON);
        self.marks.clear();
        self.marks.resize(bytes, 0);
    }

    #[inline(always)]
    pub fn bytes(&self) -> u64 {
        self.marks.len() as u64
    }

    #[inline(always)]
    pub fn start(&mut self) -> *mut u32 {
        self.words.as_mut_ptr()
    }

    /// The running wave has reached a barrier or its end.
    pub fn end_turn(&mut self) {
        self.marks.iter_mut().for_each(|marks| *marks = (*marks | *marks << OTHERS) >> OTHERS << OTHERS);
    }

    /// All of the waves have.
    pub fn pass_barrier(&mut self) {
        self.marks.fill(0);
    }

    /// Marks `BYTES` at each of the host's `pointers` that is into this memory.
    #[inline(always)]
    pub fn record<const BYTES: usize>(&mut self, access: Access, pointers: &[u64; 32]) -> Result<(), String> {
        let start = self.start() as u64;
        let conflicts = access.conflicts();
        for pointer in pointers {
            let offset = pointer.wrapping_sub(start) as usize;
            let Some(marks) = self.marks.get_mut(offset..).and_then(<[u8]>::first_chunk_mut::<BYTES>) else { continue };
            if marks.map(|marks| marks & conflicts) != [0; BYTES] {
                return Err(self.describe_race(access, offset));
            }
            *marks = marks.map(|marks| marks | access as u8);
        }
        Ok(())
    }

    #[cold]
    fn describe_race(&self, access: Access, first: usize) -> String {
        let racing = |offset: usize| (self.marks[offset] & access.conflicts()) >> OTHERS;
        let offset = (first..self.marks.len()).find(|&offset| racing(offset) != 0).expect("a byte has such marks");
        let mut kinds = [Access::Read, Access::Write, Access::Atomic].into_iter();
        let other = kinds.find(|&kind| racing(offset) & kind as u8 != 0).expect("each mark is a kind of access");
        format!(
            "a race in LDS: byte {offset:#x} is {} here, and was {} by another wave with no barrier between",
            access.participle(),
            other.participle()
        )
    }
}

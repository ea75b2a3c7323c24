//! Sub-dword addressing: gfx9's modifiers with which a vector instruction reads and writes bytes or halves of registers.

use std::mem::MaybeUninit;

use super::source::Source;
use super::syntax::{Place, Statement};
use super::value::Kind;
use super::{Action, action};
use crate::gpu::wave::{SELECTED, each_lane};

/// The spare register that takes the whole result.
const RESULT: usize = SELECTED + 2;

/// Some bits of a register.
#[derive(Clone, Copy)]
struct Field {
    shift: u32,
    width: u32,
    is_signed: bool,
}

struct Destination {
    register: usize,
    field: Field,
    /// The bits of the register that stay as they were.
    kept: u32,
}

pub struct Sdwa {
    /// Each with the spare register that takes its field.
    sources: Vec<(Source, Field, usize)>,
    destination: Option<Destination>,
}

impl Field {
    fn parse(selector: &str, is_signed: bool) -> Option<Self> {
        let (unit, index) = selector.split_once('_')?;
        let width = match unit {
            "BYTE" => 8,
            "WORD" => 16,
            _ => return None,
        };
        Some(Self { shift: width * index.parse::<u32>().ok()?, width, is_signed })
    }

    /// The low `width` bits, extended to a word.
    #[inline(always)]
    fn extend(self, bits: u32) -> u32 {
        let unused = 32 - self.width;
        if self.is_signed { ((bits << unused) as i32 >> unused) as u32 } else { bits << unused >> unused }
    }
}

/// Takes the SDWA modifiers, if there are any, and points the instruction at the spare registers.
pub fn take(s: &mut Statement) -> Option<Option<Sdwa>> {
    let mut sdwa = Sdwa { sources: Vec::new(), destination: None };
    // A carry goes to an operand between the destination and the sources.
    let first_source = if s.name.contains("_co_") { 2 } else { 1 };
    for (index, modifier) in ["src0_sel", "src1_sel"].into_iter().enumerate() {
        let Some(selector) = s.modifier(modifier) else { continue };
        let operand = s.operands.get_mut(first_source + index)?;
        let is_signed = std::mem::take(&mut operand.sign_extends);
        if selector == "DWORD" {
            continue;
        }
        // The bits of a floating-point constant depend on the instruction's type, which is not known here.
        if matches!(operand.place, Place::Float(_)) {
            return None;
        }
        let source = Source::plain(operand.place, Kind::Bits32)?;
        sdwa.sources.push((source, Field::parse(&selector, is_signed)?, SELECTED + index));
        operand.place = Place::Vector(SELECTED + index);
    }
    let unused = s.modifier("dst_unused");
    if let Some(selector) = s.modifier("dst_sel").filter(|selector| selector != "DWORD") {
        let unused = unused?;
        let field = Field::parse(&selector, unused == "UNUSED_SEXT")?;
        let kept = if unused == "UNUSED_PRESERVE" { !(((1 << field.width) - 1) << field.shift) } else { 0 };
        let operand = s.operands.front_mut()?;
        sdwa.destination = Some(Destination { register: operand.vgpr()?, field, kept });
        operand.place = Place::Vector(RESULT);
    }
    Some((!sdwa.sources.is_empty() || sdwa.destination.is_some()).then_some(sdwa))
}

impl Sdwa {
    pub fn around(self, instruction: Action) -> Option<Action> {
        action(
            #[inline(always)]
            move |wave| {
                for half in 0..wave.halves {
                    for (source, field, register) in &self.sources {
                        let mut spare = MaybeUninit::uninit();
                        let words = source.read(wave, half, 0, &mut spare);
                        wave.vgprs[half][*register] = each_lane(|lane| field.extend(words[lane] >> field.shift));
                    }
                }
                instruction(wave)?;
                let Some(Destination { register, field, kept }) = self.destination else { return Ok(()) };
                for half in 0..wave.halves {
                    let result = &wave.vgprs[half][RESULT];
                    let old = &wave.vgprs[half][register];
                    let merged = each_lane(|lane| old[lane] & kept | field.extend(result[lane]) << field.shift);
                    wave.write(half, register, &merged);
                }
                Ok(())
            },
        )
    }
}

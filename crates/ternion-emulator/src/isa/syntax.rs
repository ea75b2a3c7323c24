//! An instruction as LLVM prints it. Decoders take its operands and modifiers away as they account for them.

use std::collections::VecDeque;

use crate::gpu::memory::{LDS_APERTURE, SCRATCH_APERTURE};
use crate::gpu::wave::{ACCUMULATORS, DISCARD, EXEC, M0, TTMP7, TTMP9, VCC};
use crate::target::Generation;

/// A run of registers is known by its first.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Vector(usize),
    Scalar(usize),
    /// `null` or `off`.
    Nothing,
    /// In decimal, as inline constants are.
    Integer(i64),
    /// In hexadecimal, as the 32 bits after an instruction are.
    Literal(i64),
    /// An inline constant, whose bits depend on the operand's type.
    Float(f64),
}

/// What an operand names of a vector register: `v0`, or with true16 `v0.l` or `v0.h`.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Whole,
    Low,
    High,
}

#[derive(Clone, Copy)]
pub struct Operand {
    pub place: Place,
    pub part: Part,
    pub negate: bool,
    pub absolute: bool,
    /// SDWA's `sext(v0)`.
    pub sign_extends: bool,
}

#[derive(Clone)]
pub struct Statement {
    /// Without what only names the encoding.
    pub name: String,
    pub operands: VecDeque<Operand>,
    modifiers: Vec<(String, String)>,
    pub generation: Generation,
    /// Whether a 16-bit result clears the high half of its register, which is otherwise kept.
    pub clears_high_half: bool,
}

impl From<Place> for Operand {
    fn from(place: Place) -> Self {
        Self { place, part: Part::Whole, negate: false, absolute: false, sign_extends: false }
    }
}

impl Operand {
    fn parse(text: &str) -> Option<Self> {
        let within = |text, open, close| str::strip_prefix(text, open)?.strip_suffix(close);
        let negated = within(text, "neg(", ')')
            .or_else(|| text.strip_prefix('-').filter(|rest| !rest.starts_with(|c: char| c.is_ascii_digit())));
        let text = negated.unwrap_or(text);
        let absolute = within(text, "|", '|');
        let text = absolute.unwrap_or(text);
        let extended = within(text, "sext(", ')');
        // `lit` marks a literal whose value an inline constant could also have had.
        let text = extended.or(within(text, "lit(", ')')).unwrap_or(text);
        let (text, part) = match text.rsplit_once('.') {
            Some((register, "l")) => (register, Part::Low),
            Some((register, "h")) => (register, Part::High),
            _ => (text, Part::Whole),
        };
        Some(Self {
            place: Place::parse(text)?,
            part,
            negate: negated.is_some(),
            absolute: absolute.is_some(),
            sign_extends: extended.is_some(),
        })
    }

    /// The vector register, if the operand is all of one.
    pub fn vgpr(&self) -> Option<usize> {
        self.containing_vgpr().filter(|_| self.part == Part::Whole)
    }

    /// The vector register, if the operand is all or half of one.
    pub fn containing_vgpr(&self) -> Option<usize> {
        if let Place::Vector(register) = self.place { Some(register) } else { None }
    }

    pub fn sgpr(&self) -> Option<usize> {
        if let Place::Scalar(register) = self.place { Some(register) } else { None }
    }

    pub fn integer(&self) -> Option<i64> {
        if let Place::Integer(value) | Place::Literal(value) = self.place { Some(value) } else { None }
    }
}

impl Place {
    fn parse(text: &str) -> Option<Self> {
        let first =
            |registers: &str| -> Option<usize> { registers.trim_start_matches('[').split(':').next()?.parse().ok() };
        Some(match text {
            "null" | "off" => Self::Nothing,
            "vcc" | "vcc_lo" => Self::Scalar(VCC),
            "vcc_hi" => Self::Scalar(VCC + 1),
            "exec" | "exec_lo" => Self::Scalar(EXEC),
            "exec_hi" => Self::Scalar(EXEC + 1),
            "m0" => Self::Scalar(M0),
            "ttmp7" => Self::Scalar(TTMP7),
            "ttmp9" => Self::Scalar(TTMP9),
            "src_shared_base" => Self::Integer(LDS_APERTURE as i64),
            "src_private_base" => Self::Integer(SCRATCH_APERTURE as i64),
            _ if text.starts_with('v') => Self::Vector(first(&text[1..])?),
            _ if text.starts_with('a') => Self::Vector(ACCUMULATORS + first(&text[1..])?),
            _ if text.starts_with('s') => Self::Scalar(first(&text[1..])?),
            _ if text.contains("0x") => Self::Literal(integer(text)?),
            _ if text.contains('.') => Self::Float(text.parse().ok()?),
            _ => Self::Integer(integer(text)?),
        })
    }
}

pub fn integer(text: &str) -> Option<i64> {
    match text.split_once("0x") {
        Some(("", digits)) => u64::from_str_radix(digits, 16).ok().map(|value| value as i64),
        Some(("-", digits)) => i64::from_str_radix(digits, 16).ok().map(|value| -value),
        Some(_) => None,
        None => text.parse().ok(),
    }
}

impl Statement {
    pub fn parse(text: &str, generation: Generation) -> Option<Self> {
        let mut words = text.split_whitespace().map(|word| word.trim_end_matches(','));
        let name = ["_sdwa", "_dpp", "_e32", "_e64"].into_iter().fold(words.next()?, str::trim_end_matches);
        let mut statement = Self {
            name: name.replace("v_dual_", "v_"),
            operands: VecDeque::new(),
            modifiers: Vec::new(),
            generation,
            clears_high_half: false,
        };
        for word in words {
            match Operand::parse(word) {
                Some(operand) => statement.operands.push_back(operand),
                None => {
                    let (name, value) = word.split_once(':').unwrap_or((word, ""));
                    statement.modifiers.push((name.into(), value.into()));
                }
            }
        }
        Some(statement)
    }

    pub fn is_used_up(&self) -> bool {
        self.operands.is_empty() && self.modifiers.is_empty()
    }

    pub fn operand(&mut self) -> Option<Operand> {
        self.operands.pop_front()
    }

    pub fn vgpr(&mut self) -> Option<usize> {
        self.operand()?.vgpr()
    }

    pub fn scalar_destination(&mut self) -> Option<usize> {
        let operand = self.operand()?;
        if operand.place == Place::Nothing { Some(DISCARD) } else { operand.sgpr() }
    }

    /// Spells out an operand that the syntax leaves implicit.
    pub fn with_operand(&mut self, index: usize, place: Place) -> Option<&mut Self> {
        (index <= self.operands.len()).then(|| self.operands.insert(index, place.into()))?;
        Some(self)
    }

    /// For instructions whose destination is also their operand number `index`.
    pub fn reading_destination(&mut self, index: usize) -> Option<&mut Self> {
        let destination = *self.operands.front()?;
        (index <= self.operands.len()).then(|| self.operands.insert(index, destination))?;
        Some(self)
    }

    pub fn modifier(&mut self, name: &str) -> Option<String> {
        let index = self.modifiers.iter().position(|(known, _)| known == name)?;
        Some(self.modifiers.remove(index).1)
    }

    pub fn has(&self, name: &str) -> bool {
        self.modifiers.iter().any(|(known, _)| known == name)
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.modifier(name).is_some()
    }

    pub fn set_flag(&mut self, name: &str) {
        self.modifiers.push((name.into(), String::new()));
    }

    pub fn number_or(&mut self, name: &str, default: i64) -> Option<i64> {
        self.modifier(name).map_or(Some(default), |value| integer(&value))
    }

    /// A modifier such as `quad_perm:[1,0,3,2]`.
    pub fn list(&mut self, name: &str) -> Option<Vec<usize>> {
        Some(self.modifier(name)?.chars().filter_map(|digit| Some(digit.to_digit(10)? as usize)).collect())
    }

    /// A modifier such as `op_sel:[1,0,0]`, with a bit for each operand.
    pub fn bits_or(&mut self, name: &str, default: bool) -> [bool; 4] {
        let list = self.list(name).unwrap_or_default();
        std::array::from_fn(|index| list.get(index).map_or(default, |&bit| bit == 1))
    }
}

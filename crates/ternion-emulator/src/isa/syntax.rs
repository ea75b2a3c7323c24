//! An instruction as LLVM prints it. Decoders take its operands and modifiers away as they account for them.

use std::collections::VecDeque;

use crate::gpu::memory::{LDS_APERTURE, SCRATCH_APERTURE};
use crate::gpu::wave::{DISCARD, EXEC, M0, VCC};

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

#[derive(Clone, Copy)]
pub struct Operand {
    pub place: Place,
    pub negate: bool,
    pub absolute: bool,
}

#[derive(Clone)]
pub struct Statement {
    /// Without what only names the encoding.
    pub name: String,
    pub operands: VecDeque<Operand>,
    modifiers: Vec<(String, String)>,
}

impl From<Place> for Operand {
    fn from(place: Place) -> Self {
        Self { place, negate: false, absolute: false }
    }
}

impl Operand {
    fn parse(text: &str) -> Option<Self> {
        let within = |text, open, close| str::strip_prefix(text, open)?.strip_suffix(close);
        let negated = within(text, "neg(", ')')
            .or_else(|| text.strip_prefix('-').filter(|rest| !rest.starts_with(|c: char| c.is_ascii_digit())));
        let text = negated.unwrap_or(text);
        let absolute = within(text, "|", '|');
        let place = Place::parse(absolute.unwrap_or(text))?;
        Some(Self { place, negate: negated.is_some(), absolute: absolute.is_some() })
    }

    pub fn vgpr(&self) -> Option<usize> {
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
        let first = |registers: &str| registers.trim_start_matches('[').split(':').next()?.parse().ok();
        Some(match text {
            "null" | "off" => Self::Nothing,
            "vcc" | "vcc_lo" => Self::Scalar(VCC),
            "vcc_hi" => Self::Scalar(VCC + 1),
            "exec" | "exec_lo" => Self::Scalar(EXEC),
            "exec_hi" => Self::Scalar(EXEC + 1),
            "m0" => Self::Scalar(M0),
            "src_shared_base" => Self::Integer(LDS_APERTURE as i64),
            "src_private_base" => Self::Integer(SCRATCH_APERTURE as i64),
            _ if text.starts_with('v') => Self::Vector(first(&text[1..])?),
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
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_whitespace().map(|word| word.trim_end_matches(','));
        let name = words.next()?.trim_end_matches("_dpp").trim_end_matches("_e32").trim_end_matches("_e64");
        let mut statement =
            Self { name: name.replace("v_dual_", "v_"), operands: VecDeque::new(), modifiers: Vec::new() };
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
        self.with_operand(index, self.operands.front()?.place)
    }

    pub fn modifier(&mut self, name: &str) -> Option<String> {
        let index = self.modifiers.iter().position(|(known, _)| known == name)?;
        Some(self.modifiers.remove(index).1)
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.modifier(name).is_some()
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

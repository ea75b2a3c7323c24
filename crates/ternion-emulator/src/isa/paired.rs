//! Instructions that are two at once: RDNA's dual issue, and CDNA's packed instructions on pairs of registers.

use super::syntax::{Operand, Place, Statement};
use super::{Action, action, decode_action};

/// Both instructions read their operands before either writes.
pub fn together(first: Statement, second: Statement) -> Option<Action> {
    let register = first.operands.front()?.vgpr()?;
    let is_read = second.operands.iter().any(|operand| operand.vgpr() == Some(register));
    let first = decode_action(first)?;
    let second = decode_action(second)?;
    if !is_read {
        return action(move |wave| first(wave).and_then(|()| second(wave)));
    }
    action(move |wave| {
        let before = [wave.vgprs[0][register], wave.vgprs[1][register]];
        first(wave)?;
        let after = [0, 1].map(|half| std::mem::replace(&mut wave.vgprs[half][register], before[half]));
        second(wave)?;
        wave.vgprs[0][register] = after[0];
        wave.vgprs[1][register] = after[1];
        Ok(())
    })
}

pub fn decode(name: &str, s: &mut Statement) -> Option<Action> {
    if !matches!(name, "v_pk_add_f32" | "v_pk_mul_f32" | "v_pk_fma_f32" | "v_pk_mov_b32") {
        return None;
    }
    s.name = name.replace("_pk", "");
    let destination = s.vgpr()?;
    let sources = std::mem::take(&mut s.operands);
    // For the low result and for the high one: which sources give their high word, and which are negated.
    let takes_high = [s.bits_or("op_sel", false), s.bits_or("op_sel_hi", true)];
    let negates = [s.bits_or("neg_lo", false), s.bits_or("neg_hi", false)];
    let is_clamped = s.flag("clamp");
    let part = |word: usize| {
        let mut part = s.clone();
        part.operands.push_back(Place::Vector(destination + word).into());
        if is_clamped {
            part.set_flag("clamp");
        }
        if name == "v_pk_mov_b32" {
            // Each result has a source of its own, and `op_sel` alone picks its word.
            part.operands.push_back(word_of(sources.get(word)?.place, takes_high[0][word])?.into());
            return Some(part);
        }
        for (index, source) in sources.iter().enumerate() {
            let place = word_of(source.place, takes_high[word][index])?;
            part.operands.push_back(Operand { negate: negates[word][index], ..place.into() });
        }
        Some(part)
    };
    together(part(0)?, part(1)?)
}

/// The compiler takes only the low word of a constant, and the high one of any but zero is not documented.
fn word_of(pair: Place, is_high: bool) -> Option<Place> {
    match pair {
        Place::Vector(register) => Some(Place::Vector(register + usize::from(is_high))),
        Place::Scalar(register) => Some(Place::Scalar(register + usize::from(is_high))),
        Place::Nothing | Place::Integer(0) => Some(pair),
        Place::Integer(_) | Place::Literal(_) | Place::Float(_) => (!is_high).then_some(pair),
    }
}

//! Comparisons, scalar and vector: `s_cmp_lt_u32`, `v_cmpx_ngt_f32` and so on.

use super::syntax::{Place, Statement};
use super::value::{Half, Value};
use super::{Action, action, lanewise, uniform};
use crate::gpu::wave::EXEC;
use crate::target::Generation;

// A relation is the set of outcomes for which it holds.
const LESS: u32 = 1;
const EQUAL: u32 = 2;
const GREATER: u32 = 4;
const UNORDERED: u32 = 8;

pub fn decode(name: &str, s: &mut Statement) -> Option<Action> {
    let (rest, type_name) = name.rsplit_once('_')?;
    let (family, relation) = rest.rsplit_once('_')?;
    let is_vector = match family {
        "v_cmp" => true,
        "v_cmpx" if s.generation == Generation::Gfx9 => return also_to_exec(name, s),
        "v_cmpx" => s.with_operand(0, Place::Scalar(EXEC)).is_some(),
        "s_cmp" => false,
        "s_cmpk" if type_name == "i32" => uniform::sign_extend_immediate(s).map(|_| false)?,
        "s_cmpk" => false,
        _ => return None,
    };
    match (relation, type_name) {
        ("class", "f16") => lanewise::binary(s, |a: u16, classes: u32| is_among::<5, 10>(a.into(), classes)),
        ("class", "f32") => lanewise::binary(s, |a: u32, classes: u32| is_among::<8, 23>(a.into(), classes)),
        ("class", "f64") => lanewise::binary(s, |a: f64, classes: u32| is_among::<11, 52>(a.to_bits(), classes)),
        (_, "u16") => compare::<u16>(s, relation, is_vector),
        (_, "i16") => compare::<i16>(s, relation, is_vector),
        (_, "u32") => compare::<u32>(s, relation, is_vector),
        (_, "i32") => compare::<i32>(s, relation, is_vector),
        (_, "u64") => compare::<u64>(s, relation, is_vector),
        (_, "i64") => compare::<i64>(s, relation, is_vector),
        (_, "f16") => compare::<Half>(s, relation, is_vector),
        (_, "f32") => compare::<f32>(s, relation, is_vector),
        (_, "f64") => compare::<f64>(s, relation, is_vector),
        _ => None,
    }
}

/// gfx9's `v_cmpx` writes its mask to a destination, and to EXEC as well.
fn also_to_exec(name: &str, s: &mut Statement) -> Option<Action> {
    let destination = s.operands.front()?.sgpr()?;
    let compare = decode(&name.replace("v_cmpx", "v_cmp"), s)?;
    action(move |wave| {
        compare(wave)?;
        wave.set_pair(EXEC, wave.pair(destination));
        Ok(())
    })
}

fn outcomes(relation: &str) -> Option<u32> {
    Some(match relation {
        "f" => 0,
        "lt" => LESS,
        "eq" => EQUAL,
        "le" => LESS | EQUAL,
        "gt" => GREATER,
        "lg" | "ne" => LESS | GREATER,
        "ge" => GREATER | EQUAL,
        "o" => LESS | EQUAL | GREATER,
        "u" => UNORDERED,
        "t" => u32::MAX,
        _ => !outcomes(relation.strip_prefix('n')?)?,
    })
}

fn compare<T: Value + PartialOrd>(s: &mut Statement, relation: &str, is_vector: bool) -> Option<Action> {
    let outcomes = outcomes(relation)?;
    let holds = move |a: T, b: T| {
        let ordered = (u32::from(a < b) * LESS) | (u32::from(a == b) * EQUAL) | (u32::from(a > b) * GREATER);
        (if ordered == 0 { UNORDERED } else { ordered }) & outcomes != 0
    };
    if is_vector { lanewise::binary(s, holds) } else { uniform::test(s, holds) }
}

/// From bit 0, the classes are: signalling and quiet NaN; negative infinity, normal, denormal and zero; and the positive
/// ones in reverse.
#[inline(always)]
fn is_among<const EXPONENT_BITS: u32, const FRACTION_BITS: u32>(bits: u64, classes: u32) -> bool {
    let magnitude = bits & ((1 << (EXPONENT_BITS + FRACTION_BITS)) - 1);
    let infinity = ((1 << EXPONENT_BITS) - 1) << FRACTION_BITS;
    let rank = u32::from(magnitude > 0) + u32::from(magnitude >= 1 << FRACTION_BITS) + u32::from(magnitude == infinity);
    let of_number = if bits == magnitude { 6 + rank } else { 5 - rank };
    let class = if magnitude > infinity { (bits >> (FRACTION_BITS - 1)) as u32 & 1 } else { of_number };
    classes >> class & 1 == 1
}

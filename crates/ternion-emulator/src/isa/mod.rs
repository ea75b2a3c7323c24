//! The gfx11 instructions. Each is turned once, from its disassembly, into a closure over a wave.
//!
//! Every family has a `decode` that gives `None` for what it does not know. So does an instruction that is left with an
//! operand or a modifier that nothing has taken.

mod address;
mod atomic;
mod compare;
mod control;
mod cross_lane;
mod division;
mod dpp;
mod float;
mod integer;
mod lanewise;
mod load_store;
mod matrix;
mod scalar;
mod source;
mod syntax;
#[cfg(test)]
mod tests;
mod uniform;
mod value;
mod vector_float;
mod vector_integer;

pub use control::{Control, Step};
use syntax::Statement;

use crate::gpu::wave::Wave;
use crate::process::stop;

/// Why an instruction could not be carried out. It is boxed twice, so that a result fits in a register.
pub struct Fault(Box<Box<str>>);

impl From<String> for Fault {
    #[cold]
    fn from(reason: String) -> Self {
        Self(Box::new(reason.into()))
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

pub type Action = Box<dyn Fn(&mut Wave) -> Result<(), Fault> + Send + Sync>;

/// What an action may capture: every thread of every dispatch runs the same one.
pub trait Shared: Send + Sync + 'static {}
impl<T: Send + Sync + 'static> Shared for T {}

pub enum Instruction {
    /// Waits, hints and cache controls: every instruction here is complete before the next begins.
    NoEffect,
    Action(Action),
    Control(Control),
}

const WITHOUT_EFFECT: [&str; 12] = [
    "buffer_gl0_inv",
    "buffer_gl1_inv",
    "s_clause",
    "s_dcache_inv",
    "s_delay_alu",
    "s_nop",
    "s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)",
    "s_set_inst_prefetch_distance",
    "s_setprio",
    "s_sleep",
    "s_waitcnt",
    "v_nop",
];

pub fn decode(text: &str) -> Option<Instruction> {
    if WITHOUT_EFFECT.iter().any(|start| text.starts_with(start)) {
        return Some(Instruction::NoEffect);
    }
    if let Some((first, second)) = text.split_once(" :: ") {
        return dual_issue(Statement::parse(first)?, Statement::parse(second)?).map(Instruction::Action);
    }
    let statement = Statement::parse(text)?;
    match control::decode(statement.clone()) {
        Some(control) => Some(Instruction::Control(control)),
        None => decode_action(statement).map(Instruction::Action),
    }
}

fn decode_action(mut statement: Statement) -> Option<Action> {
    let families = [
        scalar::decode,
        vector_integer::decode,
        vector_float::decode,
        compare::decode,
        cross_lane::decode,
        matrix::decode,
        load_store::decode,
        atomic::decode,
    ];
    let name = statement.name.clone();
    let dpp = dpp::take(&mut statement)?;
    let action = families.iter().find_map(|decode| {
        let mut rest = statement.clone();
        decode(&name, &mut rest).filter(|_| rest.is_used_up())
    })?;
    match dpp {
        Some(dpp) => dpp.around(action),
        None => Some(action),
    }
}

/// VOPD: both instructions read their operands before either writes.
fn dual_issue(first: Statement, second: Statement) -> Option<Action> {
    let register = first.operands.front()?.vgpr()?;
    let is_read = second.operands.iter().any(|operand| operand.vgpr() == Some(register));
    let first = decode_action(first)?;
    let second = decode_action(second)?;
    if !is_read {
        return action(move |wave| first(wave).and_then(|()| second(wave)));
    }
    action(move |wave| {
        let before = wave.vgprs[0][register];
        first(wave)?;
        let after = std::mem::replace(&mut wave.vgprs[0][register], before);
        second(wave)?;
        wave.vgprs[0][register] = after;
        Ok(())
    })
}

/// Compiles `body`, with all that is inlined into it, for AVX2. Loops over lanes then take four steps.
fn action(body: impl Fn(&mut Wave) -> Result<(), Fault> + Shared) -> Option<Action> {
    #[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2,lzcnt,popcnt")]
    fn vectorized(body: impl Fn(&mut Wave) -> Result<(), Fault> + Shared) -> Action {
        // Only a closure that is written here has the features.
        Box::new(move |wave| body(wave))
    }
    require_features();
    // SAFETY: the processor has the features.
    Some(unsafe { vectorized(body) })
}

fn require_features() {
    use std::arch::is_x86_feature_detected as has;
    if !(has!("avx2") && has!("fma") && has!("f16c") && has!("bmi1") && has!("bmi2") && has!("lzcnt") && has!("popcnt"))
    {
        stop("the emulator needs a processor with AVX2, FMA, F16C and BMI2");
    }
}

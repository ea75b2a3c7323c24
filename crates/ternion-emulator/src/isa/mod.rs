//! The instructions of gfx11, gfx12 and gfx942. Each is turned once, from its disassembly, into a closure over a wave.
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
mod matrix_layout;
mod paired;
mod relative;
mod scalar;
mod scalar_load;
mod sdwa;
mod source;
mod spelling;
mod syntax;
#[cfg(test)]
mod tests;
mod uniform;
mod value;
mod vector_float;
mod vector_integer;

pub use control::{Control, Step};
use relative::Indexed;
use syntax::Statement;

use crate::gpu::wave::Wave;
use crate::process::stop;
use crate::target::Generation;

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

/// The beginnings of their texts.
const WITHOUT_EFFECT: [&str; 19] = [
    "buffer_gl0_inv",
    "buffer_gl1_inv",
    "buffer_inv",
    "buffer_wbl2",
    "global_inv",
    "global_wb",
    "s_clause",
    "s_dcache_inv",
    "s_dcache_wb",
    "s_delay_alu",
    "s_nop",
    "s_prefetch_",
    "s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)",
    "s_set_inst_prefetch_distance",
    "s_setprio",
    "s_sleep",
    "s_wait_",
    "s_waitcnt",
    "v_nop",
];

/// Decodes the instructions of one block, in order.
pub struct Decoder {
    generation: Generation,
    /// Set between gfx9's `s_set_gpr_idx_on` and `s_set_gpr_idx_off`, which must be in the same block.
    indexed: Option<Indexed>,
}

impl Decoder {
    pub fn new(generation: Generation) -> Self {
        Self { generation, indexed: None }
    }

    pub fn decode(&mut self, text: &str) -> Option<Instruction> {
        if WITHOUT_EFFECT.iter().any(|start| text.starts_with(start)) {
            return Some(Instruction::NoEffect);
        }
        if let Some((first, second)) = text.split_once(" :: ") {
            return paired::together(self.parse(first)?, self.parse(second)?).map(Instruction::Action);
        }
        let statement = self.parse(text)?;
        match (statement.name.as_str(), self.indexed) {
            ("s_set_gpr_idx_on", _) => {
                let (indexed, set_index) = relative::start_indexing(statement)?;
                self.indexed = Some(indexed);
                Some(Instruction::Action(set_index))
            }
            ("s_set_gpr_idx_off", _) => self.indexed.take().map(|_| Instruction::NoEffect),
            (name, Some(indexed)) if name.starts_with("v_") => {
                relative::decode_indexed(statement, indexed).map(Instruction::Action)
            }
            (_, indexed) => match control::decode(statement.clone()) {
                Some(control) => indexed.is_none().then_some(Instruction::Control(control)),
                None => decode_action(statement).map(Instruction::Action),
            },
        }
    }

    fn parse(&self, text: &str) -> Option<Statement> {
        let mut statement = Statement::parse(text, self.generation)?;
        spelling::translate(&mut statement)?;
        Some(statement)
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
        paired::decode,
        relative::decode,
        scalar_load::decode,
        load_store::decode,
        atomic::decode,
    ];
    let name = statement.name.clone();
    let dpp = dpp::take(&mut statement)?;
    let sdwa = sdwa::take(&mut statement)?;
    let action = families.iter().find_map(|decode| {
        let mut rest = statement.clone();
        decode(&name, &mut rest).filter(|_| rest.is_used_up())
    })?;
    match (dpp, sdwa) {
        (Some(dpp), None) => dpp.around(action),
        (None, Some(sdwa)) => sdwa.around(action),
        (None, None) => Some(action),
        (Some(_), Some(_)) => None,
    }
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

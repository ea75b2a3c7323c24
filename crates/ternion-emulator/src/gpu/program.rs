//! A kernel's code, decoded a block at a time as waves first reach it.

use std::ops::Range;
use std::sync::OnceLock;

use super::counts::Instructions;
use super::wave::Wave;
use crate::isa::{Action, Control, Decoder, Instruction, Step};
use crate::target::Generation;

/// The text and the size of the instruction at an address.
type Disassembler = dyn Fn(u64) -> Option<(String, u64)> + Send + Sync;

/// Instructions up to the next that may change the flow. Blocks may overlap.
struct Block {
    actions: Vec<Action>,
    /// Of each action, and then of the instruction that ends the block.
    addresses: Vec<u64>,
    /// `None` is an unknown instruction, which is an error only if a wave gets to it.
    control: Option<Control>,
    end: u64,
    instructions: Instructions,
}

pub struct Program {
    code: Range<u64>,
    generation: Generation,
    /// The block that starts at each word of the code.
    blocks: Vec<OnceLock<Box<Block>>>,
    disassemble: Box<Disassembler>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pause {
    AtBarrier,
    Ended,
}

impl Program {
    pub fn new(
        code: Range<u64>,
        generation: Generation,
        disassemble: impl Fn(u64) -> Option<(String, u64)> + Send + Sync + 'static,
    ) -> Self {
        let blocks = code.clone().step_by(4).map(|_| OnceLock::new()).collect();
        Self { code, generation, blocks, disassemble: Box::new(disassemble) }
    }

    pub fn run(&self, wave: &mut Wave) -> Result<Pause, String> {
        let mut pc = wave.pc;
        loop {
            let Some(slot) = self.blocks.get(pc.wrapping_sub(self.code.start) as usize / 4) else {
                return Err(format!("a jump to {pc:#x} leaves the code object"));
            };
            let block = slot.get_or_init(|| self.decode_block(pc));
            if let Some(counts) = &mut wave.counts {
                counts.instructions += block.instructions;
            }
            for (index, action) in block.actions.iter().enumerate() {
                action(wave).map_err(|fault| self.locate(block.addresses[index], &fault.to_string()))?;
            }
            let at_end = |problem| self.locate(block.addresses[block.actions.len()], problem);
            let control = block.control.as_ref().ok_or_else(|| at_end("unknown instruction, operand or modifier"))?;
            match control.step(wave, block.end) {
                Step::To(target) => pc = target,
                Step::Barrier => {
                    wave.pc = block.end;
                    return Ok(Pause::AtBarrier);
                }
                Step::End => return Ok(Pause::Ended),
                Step::Fault(problem) => return Err(at_end(problem)),
            }
        }
    }

    fn text_at(&self, address: u64) -> Option<(String, u64)> {
        self.code.contains(&address).then(|| (self.disassemble)(address))?
    }

    #[cold]
    fn decode_block(&self, start: u64) -> Box<Block> {
        let mut block = Block {
            actions: Vec::new(),
            addresses: Vec::new(),
            control: None,
            end: start,
            instructions: Instructions::default(),
        };
        let mut decoder = Decoder::new(self.generation);
        loop {
            let address = block.end;
            let (text, size) = self.text_at(address).unwrap_or_default();
            block.end += size;
            block.instructions += Instructions::of(&text);
            match decoder.decode(&text) {
                Some(Instruction::NoEffect) => continue,
                Some(Instruction::Action(action)) => {
                    block.actions.push(action);
                    block.addresses.push(address);
                    continue;
                }
                Some(Instruction::Control(control)) => block.control = Some(control),
                None => {}
            }
            block.addresses.push(address);
            return Box::new(block);
        }
    }

    /// The offset is the address that a disassembly of the code object shows.
    #[cold]
    fn locate(&self, address: u64, problem: &str) -> String {
        let text = self.text_at(address).map_or("(not an instruction)".into(), |(text, _)| text);
        format!("at {address:#x} (offset {:#x}), `{text}`: {problem}", address - self.code.start)
    }
}

#[cfg(test)]
impl Program {
    /// Lines of four bytes each from address 0, followed by `s_endpgm`.
    pub fn from_assembly(generation: Generation, assembly: &str) -> Self {
        let lines: Vec<String> = assembly.lines().map(str::trim).chain(["s_endpgm"]).map(String::from).collect();
        Self::new(0..4 * lines.len() as u64, generation, move |address| Some((lines[address as usize / 4].clone(), 4)))
    }
}

//! Compiles a template with a check of the budget around each operation, and runs it.
//!
//! MiniJinja has no hook for its operators. So each such instruction is swapped for a jump to the end of the program,
//! where it runs between its checks and jumps back. No other instruction moves.

use std::sync::Arc;

use minijinja::machinery::{self, CompiledTemplate, Instruction, Instructions, TemplateConfig};
use minijinja::value::{ValueKind, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, ErrorKind, Value};

use super::budget::{Budget, check_storable};
use super::collections;
use super::dialect::{PERCENT, failure, syntax};
use crate::{Error, Result};

/// Tests that fail the rendering if their value is over the budget. The first is true of a list that is not built yet.
const CHECK: &str = "$check";
const CHECK_STORABLE: &str = "$check_storable";
/// Has a test or a filter looked up by its name.
const UNCACHED: u8 = u8::MAX;

pub fn compile(source: &str) -> Result<CompiledTemplate<'_>> {
    let config = TemplateConfig { syntax_config: syntax(), default_auto_escape: Arc::new(|_| AutoEscape::None) };
    let mut template = CompiledTemplate::new("template", source, &config).map_err(failure)?;
    template.blocks.values_mut().chain([&mut template.instructions]).for_each(add_checks);
    Ok(template)
}

pub fn render(source: &str, mut environment: Environment<'static>, variables: Value, budget: Budget) -> Result<String> {
    let template = compile(source)?;
    environment.set_fuel(Some(budget.steps));
    collections::bound(&mut environment, budget);
    environment.add_test(CHECK, move |value: ValueOrKwargs| {
        let value = value.into_value();
        budget.check(&value).map(|()| value.kind() == ValueKind::Iterable)
    });
    environment.add_test(CHECK_STORABLE, |value: &Value| check_storable(value).map(|()| true));

    let mut text = String::new();
    let CompiledTemplate { instructions, blocks, .. } = &template;
    let mut output = machinery::make_string_output(&mut text);
    let ran = machinery::eval(&environment, instructions, variables, blocks, &mut output, AutoEscape::None).map(drop);
    ran.and_then(|()| budget.check_bytes(text.len())).map_err(|error| match error.kind() == ErrorKind::OutOfFuel {
        true => Error::Template(format!("it needs more than {} steps, where 64 bytes count as one", budget.steps)),
        false => failure(error),
    })?;
    Ok(text)
}

fn add_checks(program: &mut Instructions<'_>) {
    let end = program.add(Instruction::Jump(u32::MAX));
    let mut next = end + 1;
    for at in 0..end {
        let instruction = program.get(at).expect("it comes before the end").clone();
        let Some(detour) = checked(instruction, next, at + 1) else { continue };
        let line = program.get_line(at).and_then(|line| line.try_into().ok()).unwrap_or_default();
        *program.get_mut(at).expect("it comes before the end") = Instruction::Jump(next);
        for instruction in detour.into_iter().chain([Instruction::Jump(at + 1)]) {
            next = program.add_with_line(instruction, line) + 1;
        }
    }
}

/// What runs from `start` instead of `instruction`, if that can make a large value or take long.
#[expect(clippy::wildcard_enum_match_arm, reason = "the others depend on MiniJinja's features")]
fn checked(instruction: Instruction<'_>, start: u32, back: u32) -> Option<Vec<Instruction<'_>>> {
    use Instruction::*;
    let test = |name| [DupTop, PerformTest(name, Some(1), UNCACHED)];
    let check = |name| [&test(name)[..], &[DiscardTop]].concat();
    // Lazy slices and sums would pile up on one another unseen. Python has lists here too.
    let check_result = [&test(CHECK)[..], &[JumpIfFalse(back), ApplyFilter("list", Some(1), UNCACHED)]].concat();
    match instruction {
        SetAttr(_) => return Some([check(CHECK), vec![Swap], check(CHECK_STORABLE), vec![Swap, instruction]].concat()),
        // A loop may have nothing else that reads the clock.
        Iterate(_) => {
            return Some(vec![LoadConst(().into()), PerformTest(CHECK, Some(1), UNCACHED), DiscardTop, instruction]);
        }
        // `loop.changed` keeps its arguments.
        CallMethod("changed", Some(count)) => {
            let pack = BuildTuple(Some(usize::from(count) - 1));
            return Some([vec![pack], check(CHECK), vec![CallMethod("changed", Some(2))]].concat());
        }
        // After a string, Python's `%` formats.
        Rem => {
            let formats = [Swap, ApplyFilter(PERCENT, Some(2), UNCACHED)];
            let formats = [&formats[..], &check(CHECK), &[Jump(back)]].concat();
            let choose = [&[Swap][..], &test("string")].concat();
            let otherwise = JumpIfFalse(start + (choose.len() + 1 + formats.len()) as u32);
            return Some([choose, vec![otherwise], formats, vec![Swap, Rem]].concat());
        }
        Add | Mul | StringConcat | Slice | GetItem | EndCapture => {}
        Eq | Ne | Gt | Gte | Lt | Lte | In | CompareAndPreserve(_) => {}
        BuildList(_) | BuildTuple(_) | BuildMap(_) | BuildKwargs(_) | MergeKwargs(_) => {}
        ApplyFilter(..) | PerformTest(..) | CallFunction(..) | CallMethod(..) | CallObject(_) => {}
        _ => return None,
    }
    Some([vec![instruction], check_result].concat())
}

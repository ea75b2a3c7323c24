//! No barrier in a shader for Metal depends on what workgroup memory holds.
//!
//! wgpu passes workgroup variables to a Metal kernel as arguments, and Apple's compiler is reported to take no barrier
//! as a write to those (<https://github.com/gfx-rs/wgpu/issues/4500>). A thread may then branch on what it stored itself
//! and not on what another did, and wait at a barrier that the others never reach.

use std::collections::{BTreeSet, HashSet};

use naga::{AddressSpace, Block, Expression, Function, GlobalVariable, Handle, LocalVariable, Module, Statement};

/// The functions with a barrier that is reached, or not, according to a value from workgroup memory.
pub fn steered_barriers(module: &Module) -> BTreeSet<String> {
    let shared = module.global_variables.iter().filter(|(_, variable)| variable.space == AddressSpace::WorkGroup);
    let mut tracer = Tracer { module, globals: shared.map(|(handle, _)| handle).collect(), found: BTreeSet::new() };
    tracer.call(&module.entry_points[0].function, Vec::new(), false);
    tracer.found
}

/// Follows the shader with every call inlined. A value is tainted if it derives from workgroup memory, and a statement
/// is steered if a tainted value decides whether it runs.
struct Tracer<'a> {
    module: &'a Module,
    /// The tainted ones.
    globals: HashSet<Handle<GlobalVariable>>,
    found: BTreeSet<String>,
}

/// One call of a function.
struct Frame<'a> {
    function: &'a Function,
    tainted_arguments: Vec<bool>,
    tainted: HashSet<Handle<Expression>>,
    tainted_locals: HashSet<Handle<LocalVariable>>,
    has_tainted_result: bool,
    /// Whether a steered statement has left the function, or the innermost loop. That steers the rest of it.
    has_returned: bool,
    has_left_loop: bool,
}

#[expect(clippy::wildcard_enum_match_arm, reason = "naga's other expressions and statements are for graphics")]
impl<'a> Tracer<'a> {
    /// Returns whether the result is tainted.
    fn call(&mut self, function: &'a Function, tainted_arguments: Vec<bool>, steered: bool) -> bool {
        let mut frame = Frame {
            function,
            tainted_arguments,
            tainted: HashSet::new(),
            tainted_locals: HashSet::new(),
            has_tainted_result: false,
            has_returned: false,
            has_left_loop: false,
        };
        self.block(&mut frame, &function.body, steered);
        frame.has_tainted_result
    }

    fn block(&mut self, frame: &mut Frame<'a>, block: &'a Block, steered: bool) {
        for statement in block {
            let steered = steered || frame.has_returned || frame.has_left_loop;
            self.statement(frame, statement, steered);
        }
    }

    fn statement(&mut self, frame: &mut Frame<'a>, statement: &'a Statement, steered: bool) {
        match *statement {
            Statement::Emit(ref range) => {
                for expression in range.clone() {
                    if operands(&frame.function.expressions[expression]).iter().any(|&it| self.is_tainted(frame, it)) {
                        frame.tainted.insert(expression);
                    }
                }
            }
            Statement::Block(ref block) => self.block(frame, block, steered),
            Statement::If { condition, ref accept, ref reject } => {
                let steered = steered || self.is_tainted(frame, condition);
                [accept, reject].into_iter().for_each(|block| self.block(frame, block, steered));
            }
            Statement::Switch { selector, ref cases } => {
                let steered = steered || self.is_tainted(frame, selector);
                cases.iter().for_each(|case| self.block(frame, &case.body, steered));
            }
            Statement::Loop { ref body, ref continuing, break_if } => {
                let has_left_outer = std::mem::take(&mut frame.has_left_loop);
                let mut before = None;
                loop {
                    let count = self.globals.len() + frame.tainted_locals.len() + frame.tainted.len();
                    let state = (count, frame.has_returned, frame.has_left_loop);
                    if before.replace(state) == Some(state) {
                        break;
                    }
                    [body, continuing].into_iter().for_each(|block| self.block(frame, block, steered));
                    frame.has_left_loop |= break_if.is_some_and(|condition| self.is_tainted(frame, condition));
                }
                frame.has_left_loop = has_left_outer;
            }
            Statement::Break | Statement::Continue => frame.has_left_loop |= steered,
            Statement::Return { value } => {
                frame.has_tainted_result |= steered || value.is_some_and(|value| self.is_tainted(frame, value));
                frame.has_returned |= steered;
            }
            Statement::Store { pointer, value } if steered || self.is_tainted(frame, value) => {
                self.taint_variable(frame, pointer);
            }
            Statement::Call { function, ref arguments, result } => {
                let arguments = arguments.iter().map(|&argument| self.is_tainted(frame, argument)).collect();
                if self.call(&self.module.functions[function], arguments, steered) {
                    frame.tainted.extend(result);
                }
            }
            Statement::Atomic { pointer: operand, result: Some(result), .. }
            | Statement::SubgroupGather { argument: operand, result, .. }
            | Statement::SubgroupCollectiveOperation { argument: operand, result, .. }
            | Statement::WorkGroupUniformLoad { pointer: operand, result }
                if self.is_tainted(frame, operand) =>
            {
                frame.tainted.insert(result);
            }
            _ => {}
        }
        if steered && matches!(statement, Statement::ControlBarrier(_) | Statement::WorkGroupUniformLoad { .. }) {
            self.found.extend(frame.function.name.clone());
        }
    }

    fn is_tainted(&self, frame: &Frame<'_>, expression: Handle<Expression>) -> bool {
        match frame.function.expressions[expression] {
            Expression::GlobalVariable(global) => self.globals.contains(&global),
            Expression::LocalVariable(local) => frame.tainted_locals.contains(&local),
            Expression::FunctionArgument(index) => frame.tainted_arguments.get(index as usize) == Some(&true),
            _ => frame.tainted.contains(&expression),
        }
    }

    fn taint_variable(&mut self, frame: &mut Frame<'_>, pointer: Handle<Expression>) {
        match frame.function.expressions[pointer] {
            Expression::Access { base, .. } | Expression::AccessIndex { base, .. } => self.taint_variable(frame, base),
            Expression::GlobalVariable(global) => _ = self.globals.insert(global),
            Expression::LocalVariable(local) => _ = frame.tainted_locals.insert(local),
            ref other => panic!("a store through {other:?} cannot be followed"),
        }
    }
}

#[expect(clippy::wildcard_enum_match_arm, reason = "the other expressions have no operands, or are for graphics")]
fn operands(expression: &Expression) -> Vec<Handle<Expression>> {
    match *expression {
        Expression::AccessIndex { base: only, .. }
        | Expression::Splat { value: only, .. }
        | Expression::Swizzle { vector: only, .. }
        | Expression::Load { pointer: only }
        | Expression::Unary { expr: only, .. }
        | Expression::Relational { argument: only, .. }
        | Expression::As { expr: only, .. }
        | Expression::Bitcast { expr: only, .. } => vec![only],
        Expression::Access { base: a, index: b } | Expression::Binary { left: a, right: b, .. } => vec![a, b],
        Expression::Select { condition: a, accept: b, reject: c } | Expression::CooperativeMultiplyAdd { a, b, c } => {
            vec![a, b, c]
        }
        Expression::Math { arg, arg1, arg2, arg3, .. } => [Some(arg), arg1, arg2, arg3].into_iter().flatten().collect(),
        Expression::Compose { ref components, .. } => components.clone(),
        Expression::CooperativeLoad { ref data, .. } => vec![data.pointer],
        _ => Vec::new(),
    }
}

#[test]
fn a_barrier_is_found_however_workgroup_memory_steers_it() {
    let is_steered = |body: &str| {
        let text = format!(
            "var<workgroup> flag: u32; var<private> copy: u32;
            fn same(x: u32) -> u32 {{ return x; }}
            fn wait() {{ workgroupBarrier(); }}
            @compute @workgroup_size(64) fn main(@builtin(workgroup_id) place: vec3u) {{ {body} }}"
        );
        !steered_barriers(&naga::front::wgsl::parse_str(&text).unwrap()).is_empty()
    };
    for body in [
        "if workgroupUniformLoad(&flag) == 1u { wait(); }",
        "if workgroupUniformLoad(&flag) == 1u && place.x > 0u { wait(); }",
        "if same(flag) == 1u { return; } wait();",
        "copy = flag; for (var i = 0u; i < copy; i++) { wait(); }",
        "loop { wait(); if flag == 1u { break; } }",
        "var seen = false; if flag == 1u { seen = true; } if seen { wait(); }",
    ] {
        assert!(is_steered(body), "{body}");
    }
    for body in ["copy = same(flag); if same(place.x) == 1u { wait(); }", "while flag > copy { copy++; } wait();"] {
        assert!(!is_steered(body), "{body}");
    }
}

//! The screens that the back end makes of its heads, and the programs that use them.

use ternion_gpu_common::Compiling;
use ternion_plan::{Backend, Op, Program, Result, RowClass, Sizes};

use super::{GpuBackend, bind};
use crate::launch::Launch;
use crate::program::Compiled;
use crate::select::{Screen, Selector};

impl GpuBackend {
    /// The screen at the end of `ops`, unless its kernels have been rejected.
    pub(super) fn screen(&self, ops: &[Op]) -> Option<Screen> {
        Screen::find(ops).filter(|screen| !self.rejections.cover(&ops[screen.head.first_op], Screen::KERNEL))
    }

    /// What stands for its head, in the steps that are small enough.
    pub(super) fn select_screened(&self, screen: Screen, class: RowClass, capacity: Sizes) -> Option<Vec<Launch>> {
        let estimates = self.select(&screen.estimating(), class, capacity)?;
        Some(screen.launches(Selector::new(self.context.target, class, capacity), estimates))
    }

    /// Puts a screen in the place of the head, if `program` ends in one and its kernels compile. `ops` has the launches of each op.
    pub(super) fn use_screen(&mut self, program: &Program<'_>, ops: &mut [Vec<Launch>]) -> Result<()> {
        let Some(mut screen) = self.screen(program.ops) else { return Ok(()) };
        self.compile_kernels(&[(&screen.estimating(), program.class)])?;
        if let Some(why) = self.compile_sources(vec![&screen.source()])?.into_values().next() {
            tracing::warn!("the screened head does not compile for this GPU, so the whole head is read");
            return if self.compile_failures.are_errors { Err(why) } else { Ok(()) };
        }
        screen.copy.id = self.make_screen(screen)?;
        if let Some(launches) = self.select_screened(screen, program.class, program.capacity) {
            screen.replace(self.context.target, launches, ops);
        }
        Ok(())
    }

    /// Returns its id. Programs with the same head share one.
    fn make_screen(&mut self, screen: Screen) -> Result<usize> {
        let head = screen.head.segment.weight.id;
        if let Some(&id) = self.screens.get(&head) {
            return Ok(id);
        }
        let (id, buffer) = (self.weights.len(), self.allocate(screen.bytes())?);
        self.weights.push(self.buffers[buffer].pointer(0, screen.bytes())?);
        let making = bind(&self.modules, screen.making([self.weights[head], self.weights[id]]), Ok)?;
        Compiled { ops: vec![vec![making]], chains: Vec::new() }.launch(&self.context, Sizes::default())?;
        self.screens.insert(head, id);
        Ok(id)
    }
}

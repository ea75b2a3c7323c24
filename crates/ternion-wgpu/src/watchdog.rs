//! How much work one submission may hold. A system resets a GPU that one keeps busy for too long: amdgpu and Windows
//! after 2 s.
//!
//! wgpu does not say how fast a GPU is, so work is timed as if on the slowest of its type. A fast one loses little by
//! that, since the submissions that it gets still take it milliseconds.

use std::ops::Range;

/// A quarter of the limit, which leaves room for a GPU that is throttled, or slower than was thought.
pub const SUBMISSION_SECONDS: f64 = 0.5;
/// Workgroups in a row of the grid, which no device lets exceed 65,535. `prelude.wgsl` undoes the folding.
pub const GRID_WIDTH: usize = 1 << 15;

/// The most that a launch does in one step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub multiply_adds: f64,
    /// To and from the device's memory.
    pub bytes: f64,
}

/// What the shaders can be relied on to do in a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speed {
    pub multiply_adds: f64,
    pub multiply_adds_on_matrices: f64,
    pub bytes: f64,
}

impl Speed {
    /// About a fifth of the peak of two RDNA 2 compute units, or with matrices of a Radeon 740M.
    pub const INTEGRATED: Self = Self { multiply_adds: 50e9, multiply_adds_on_matrices: 250e9, bytes: 10e9 };
    /// About a third of the peak of a Radeon RX 550, or with matrices a tenth of that of an RX 7600.
    pub const DISCRETE: Self = Self { multiply_adds: 200e9, multiply_adds_on_matrices: 2e12, bytes: 50e9 };

    pub fn seconds(self, work: Work, on_matrices: bool) -> f64 {
        let multiply_adds = if on_matrices { self.multiply_adds_on_matrices } else { self.multiply_adds };
        work.multiply_adds / multiply_adds + work.bytes / self.bytes
    }
}

/// Those of a launch's workgroups that go in one dispatch.
#[derive(Clone, Debug)]
pub struct Part {
    pub groups: Range<usize>,
    /// In the whole launch.
    pub all_groups: usize,
    pub seconds: f64,
}

/// Cuts a launch that takes `seconds` into parts that each fit in a submission, or have one workgroup. Workgroups are
/// independent, so no result depends on the cuts.
pub fn parts(all_groups: usize, seconds: f64) -> impl Iterator<Item = Part> {
    let each = seconds / all_groups as f64;
    let most = ((SUBMISSION_SECONDS / each) as usize).clamp(1, all_groups.max(1));
    // A short part at the end would leave most of the GPU idle.
    let mut length = all_groups.div_ceil(all_groups.div_ceil(most).max(1)).max(1);
    if (GRID_WIDTH..all_groups).contains(&length) {
        // Only the last part may have a ragged grid, whose spare workgroups lie past the end of the launch.
        length -= length % GRID_WIDTH;
    }
    (0..all_groups).step_by(length).map(move |first| {
        let groups = first..all_groups.min(first + length);
        Part { seconds: each * groups.len() as f64, groups, all_groups }
    })
}

/// The seconds of work in the submission that is being gathered.
#[derive(Default)]
pub struct Load(f64);

impl Load {
    /// Takes `part` on if there is room for it, as there always is in an empty submission.
    pub fn admit(&mut self, part: &Part) -> bool {
        let fits = self.0 == 0.0 || self.0 + part.seconds <= SUBMISSION_SECONDS;
        if fits {
            self.0 += part.seconds;
        }
        fits
    }
}

#[test]
fn parts_fit_and_run_each_workgroup_once() {
    for all_groups in [0, 1, 7, 288, GRID_WIDTH, GRID_WIDTH + 1, 5 * GRID_WIDTH + 3, 1 << 24] {
        for seconds in [0.0, 0.3, 0.51, 1.2, 40.0, 1e4] {
            let mut next = 0;
            for Part { groups, seconds, .. } in parts(all_groups, seconds) {
                assert_eq!(groups.start, next);
                assert!(seconds <= SUBMISSION_SECONDS * 1.000_001 || groups.len() == 1);
                let dispatched = groups.len().min(GRID_WIDTH) * groups.len().div_ceil(GRID_WIDTH);
                next = all_groups.min(groups.start + dispatched);
                assert_eq!(next, groups.end);
            }
            assert_eq!(next, all_groups);
        }
        assert_eq!(parts(all_groups, 0.4).count(), all_groups.min(1));
    }
}

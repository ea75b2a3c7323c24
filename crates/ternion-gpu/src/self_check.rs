//! The check of a GPU's kernels on its first use. One that fails gives way to a plainer kernel, or to its op's fallback.

use ternion_plan::verify::{self, Case, Fault};
use ternion_plan::{Backend, Error, Op, Result};

use crate::GpuBackend;
use crate::cache::Key;
use crate::launch::Launch;

/// A kernel that gave a wrong answer for an op, or none.
pub struct Rejection {
    op: String,
    kernel: String,
}

impl Rejection {
    /// Whether `launches` has all that the kernel consists of, and so shares its fault.
    pub fn covers(&self, op: &Op, launches: &[Launch]) -> bool {
        let is_launched = |entry: &str| launches.iter().any(|launch| launch.entry == entry);
        self.op == op.name() && self.kernel.split('+').all(is_launched)
    }
}

#[derive(PartialEq)]
enum Verdict {
    Lasting,
    /// Some kernel could not be run, perhaps only for want of memory or disk space.
    ForNow,
}

impl GpuBackend {
    /// Holds each kind of kernel to the reference on a small case, or recalls having done so. It is an error, and is
    /// not remembered, if a basic op is left with no kernel.
    pub fn self_check(&mut self) -> Result<()> {
        let cases = Vec::from_iter(verify::quick_table().into_iter().filter(|case| !case.op.is_shortcut()));
        let key = self.self_check_key(&cases);
        // An entry has a line for each rejection: the op, a space, and the kernel.
        if let Some(entry) = self.compiler.cache.get(key) {
            let entry = String::from_utf8_lossy(&entry);
            let lines = entry.lines().filter_map(|line| line.split_once(' '));
            self.rejections = lines.map(|(op, kernel)| Rejection { op: op.into(), kernel: kernel.into() }).collect();
        } else if self.reject_failures(&cases)? == Verdict::Lasting {
            let lines: Vec<_> = self.rejections.iter().map(|it| format!("{} {}", it.op, it.kernel)).collect();
            self.compiler.cache.put(key, lines.join("\n").as_bytes());
        }
        for Rejection { op, kernel } in &self.rejections {
            tracing::warn!(
                "the kernel {kernel} failed its self-check on this GPU, so {op} takes a slower path; {}",
                self.request_for_report()
            );
        }
        self.peak_memory = 0;
        Ok(())
    }

    /// Covers the device, its software, and all the code that the check would run.
    fn self_check_key(&self, cases: &[Case]) -> Key {
        let mut text = format!("self-check {} {} {:?}", env!("CARGO_PKG_VERSION"), self.info().name, self.details());
        for launch in cases.iter().filter_map(|case| self.select(&case.op, case.class(), case.sizes)).flatten() {
            text += &launch.source.text(self.compiler.toolchain.platform);
        }
        self.compiler.key(&text)
    }

    fn reject_failures(&mut self, cases: &[Case]) -> Result<Verdict> {
        tracing::warn!("checking the kernels against the reference, since this GPU is used for the first time");
        let mut verdict = Verdict::Lasting;
        for case in cases {
            while let Some(kernel) = self.kernel(&case.op, case.class()) {
                let Err(why) = verify::check_kernel(self, case) else { break };
                match why {
                    Fault::Wrong(_) => {}
                    Fault::NotRun(_) => verdict = Verdict::ForNow,
                }
                let op = case.op.name();
                tracing::info!("{kernel} fails {op} ({}): {why}", case.label);
                self.rejections.push(Rejection { op: op.into(), kernel: kernel.clone() });
                if case.op.fused().is_none() && self.kernel(&case.op, case.class()).is_none() {
                    let (kind, request) = (self.info().kind, self.request_for_report());
                    return Err(Error::Device(format!(
                        "{kind}: the kernel {kernel} failed its self-check ({why}), and {op} has no fallback; use \
                         --device cpu, and {request}"
                    )));
                }
            }
        }
        Ok(verdict)
    }

    fn request_for_report(&self) -> String {
        format!("please report what `ternion verify --device {}:{}` prints", self.info().kind, self.info().ordinal)
    }
}

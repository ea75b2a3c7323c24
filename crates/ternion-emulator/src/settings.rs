//! What the environment asks of the emulator.

use std::sync::LazyLock;

use crate::process::stop;

pub struct Target {
    pub name: &'static str,
    /// Major, minor and stepping, with two decimal digits each.
    pub version: u32,
    pub wave_size: u32,
    pub is_apu: bool,
}

const TARGETS: [Target; 4] = [
    Target { name: "gfx1151", version: 11_05_01, wave_size: 32, is_apu: true },
    Target { name: "gfx1100", version: 11_00_00, wave_size: 32, is_apu: false },
    Target { name: "gfx1201", version: 12_00_01, wave_size: 32, is_apu: false },
    Target { name: "gfx942", version: 9_04_02, wave_size: 64, is_apu: false },
];

impl Target {
    pub fn is_interpreted(&self) -> bool {
        self.version / 10_000 == 11
    }
}

pub struct Settings {
    pub target: &'static Target,
    pub trace: bool,
    execute: bool,
    skipped: Vec<String>,
}

pub static SETTINGS: LazyLock<Settings> =
    LazyLock::new(|| Settings::read(|name| std::env::var(name).ok()).unwrap_or_else(|reason| stop(reason)));

impl Settings {
    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let name = variable("TERNION_EMULATOR_TARGET").unwrap_or(TARGETS[0].name.into());
        let Some(target) = TARGETS.iter().find(|target| target.name == name) else {
            return Err(format!("TERNION_EMULATOR_TARGET is {name}, not one of {:?}", TARGETS.map(|known| known.name)));
        };
        let switch = |name, default| match variable(name).as_deref() {
            None => Ok(default),
            Some(digit @ ("0" | "1")) => Ok(digit == "1"),
            Some(other) => Err(format!("{name} is {other}, not 0 or 1")),
        };
        let execute = switch("TERNION_EMULATOR_EXECUTE", true)?;
        let trace = switch("TERNION_EMULATOR_TRACE", false)?;
        if execute && !target.is_interpreted() {
            return Err(format!("{name} code cannot be executed: set TERNION_EMULATOR_EXECUTE=0"));
        }
        let skipped = variable("TERNION_EMULATOR_SKIP").unwrap_or_default().split(',').map(String::from).collect();
        Ok(Self { target, trace, execute, skipped })
    }

    /// Whether one of the application's kernels is executed.
    pub fn executes(&self, kernel: &str) -> bool {
        self.execute && !self.skipped.iter().any(|name| name == kernel)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, String> {
        Settings::read(|asked| (asked == format!("TERNION_EMULATOR_{name}")).then(|| value.into()))
    }

    #[test]
    fn kernels_are_skipped_by_their_whole_name() {
        let settings = with("SKIP", "gemm,rope").unwrap();
        assert_eq!(["gemm", "rope", "gemm_tiled"].map(|name| settings.executes(name)), [false, false, true]);
        assert!(!with("EXECUTE", "0").unwrap().executes("gemm"));
    }

    #[test]
    fn bad_settings_are_refused() {
        assert!(with("TARGET", "gfx9000").err().unwrap().contains("not one of"));
        assert!(with("TARGET", "gfx942").err().unwrap().contains("TERNION_EMULATOR_EXECUTE=0"));
        assert!(with("EXECUTE", "no").is_err());
    }
}

//! Tests that need no device, and ignored ones that need Vulkan.

mod barriers;
mod on_device;
mod selection;
mod submissions;
mod translation;

use crate::Api;
use crate::features::Features;
use crate::watchdog::Speed;

/// As wgpu reports an M1 or later.
const APPLE: Features = Features {
    api: Api::Metal,
    subgroups: Some([4, 64]),
    half: true,
    short: true,
    packed_dot: false,
    matrix_side: Some(8),
    most_threads: 1024,
    shared_bytes: 32 << 10,
    enough_groups: 192,
    speed: Speed::INTEGRATED,
    binding_bytes: 1 << 31,
};
/// As Mesa's RADV has it.
const RDNA3: Features = Features {
    api: Api::Vulkan,
    subgroups: Some([32, 64]),
    packed_dot: true,
    matrix_side: Some(16),
    shared_bytes: 64 << 10,
    ..APPLE
};
/// Likewise, with only waves of 64 and no matrix instructions.
const VEGA: Features = Features { subgroups: Some([64, 64]), matrix_side: None, ..RDNA3 };
/// As Mesa's ANV has Xe and Arc, whose matrices are not square. Their compiler chooses each shader's subgroup size.
const INTEL: Features = Features { subgroups: Some([8, 32]), matrix_side: None, most_threads: 512, ..RDNA3 };
const NVIDIA: Features =
    Features { subgroups: Some([32, 32]), shared_bytes: 48 << 10, speed: Speed::DISCRETE, ..RDNA3 };

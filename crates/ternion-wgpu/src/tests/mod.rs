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
const RDNA3: Features = Features {
    api: Api::Vulkan,
    subgroups: Some([32, 64]),
    packed_dot: true,
    matrix_side: Some(16),
    shared_bytes: 64 << 10,
    ..APPLE
};
const NVIDIA: Features =
    Features { subgroups: Some([32, 32]), shared_bytes: 48 << 10, speed: Speed::DISCRETE, ..RDNA3 };

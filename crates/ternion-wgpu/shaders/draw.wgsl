// A row's `SamplingRow`, and its noise.

fn setting(row: u32, word: u32) -> u32 { return settings[row * SETTING_WORDS + word]; }

// By its bits, since a GPU may take a subnormal temperature for zero.
fn is_greedy(row: u32) -> bool { return setting(row, 0u) << 1u == 0u; }

fn mixed(word: u32) -> u32 {
    var x = (word ^ word >> 16u) * 0x7feb352du;
    x = (x ^ x >> 15u) * 0x846ca68bu;
    return x ^ x >> 16u;
}

fn seeds_of(row: u32) -> vec2u {
    let first = mixed(mixed(setting(row, 4u) ^ 0x9e3779b9u) + setting(row, 6u));
    return vec2u(first, mixed(mixed(setting(row, 5u) ^ 0x85ebca6bu) + first));
}

fn gumbel(seeds: vec2u, token: u32) -> f32 {
    let bits = mixed(mixed(token ^ seeds.x) + seeds.y);
    return -log(-log1p(-min((f32(bits) + 0.5) / 4294967296.0, 0x1.fffffep-1f)));
}

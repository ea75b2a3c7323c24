// How the `sums` of `gemv.wgsl` are added up over a team: by shuffles within a subgroup, and then through `parts`.

// So many of a team's threads are sure to lie in one subgroup.
# set sure = [LANES, LEAST_SUBGROUP] | min
# set count = 4 * TOKENS

// By token, then by slot, and then by *piece*: the threads of a team that share a subgroup.
var<workgroup> parts: array<f32, TOKENS * BLOCK * LANES / {{ sure }}u>;

fn piece_lanes() -> u32 { return min(LANES, subgroup_size); }
fn pieces() -> u32 { return LANES >> firstTrailingBit(piece_lanes()); }

// Takes the sums of a team whose slots start at `slot`, and clears them.
fn hand_in(slot: u32) {
    # for at in range(count)
    var sum_{{ at }} = sums[{{ at // 4 }}][{{ at % 4 }}];
    # endfor
    sums = array<vec4f, TOKENS>();
    // Time and again a thread gives half of its sums to another, for half of that one's.
    # for apart in [1, 2, 4, 8, 16] if apart < sure and apart < count
    {
        let is_odd = (thread & {{ apart }}u) != 0u;
        # for at in range(count // apart // 2)
        #   set pair = "sum_" ~ 2 * at ~ ", sum_" ~ (2 * at + 1)
        sum_{{ at }} = select({{ pair }}, is_odd) + subgroupShuffleXor(select({{ pair }}, !is_odd), {{ apart }}u);
        # endfor
    }
    # endfor
    # set spread = [sure, count] | min
    let lane = thread & (piece_lanes() - 1u);
    let piece = thread % LANES >> firstTrailingBit(piece_lanes());
    # for at in range(count // spread)
    #   if MOST_SUBGROUP > 1
    for (var apart = {{ spread }}u; apart < MOST_SUBGROUP; apart *= 2u) {
        if apart < piece_lanes() {
            sum_{{ at }} += subgroupShuffleXor(sum_{{ at }}, apart);
        }
    }
    #   endif
    if lane < {{ spread }}u {
        let own = {{ at * spread }}u + lane;
        parts[(own / 4u * BLOCK + slot + own % 4u) * pieces() + piece] = sum_{{ at }};
    }
    # endfor
}

// `at` counts the slots of one token after another.
fn collected(at: u32) -> f32 {
    var sum = 0.0;
    for (var piece = 0u; piece < pieces(); piece++) {
        sum += parts[at * pieces() + piece];
    }
    return sum;
}

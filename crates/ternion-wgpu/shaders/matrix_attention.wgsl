// Attention for prefill, on cooperative matrices. A workgroup takes `TILE` tokens of one head through the context, `KEYS`
// at a time. Each subgroup, a team, has `SIDE` of the tokens and one of the head's `SLICES`, which is as much as its
// registers hold. Between the two products, `LANES` threads share each token's scores, and add up those of the slices.
//
// A matrix can be scaled row by row only through memory. So scores are measured from a top that is raised only when
// one passes it by `SLACK`, which is rare.
# include "cache"
# include "spans"
# include "stage"
# set depth = HEAD_DIM // SLICES // SIDE
# set across = KEYS // SIDE
# set unrolled = across if SIDE == 16 else 1
# set turns = (KEYS * HEAD_DIM // 8 + THREADS - 1) // THREADS

const TEAMS = TILE / SIDE * SLICES;
const LANES = min(THREADS / TILE, KEYS / 4u);
const OWN_QUADS = KEYS / 4u / LANES;
const OCTETS = HEAD_DIM / 8u;
const SLICE_OCTETS = OCTETS / SLICES;
// Keeps the shares within `f16`.
const SLACK = 8.0;

// In octets of `stage`, which has the keys and the values in turn, and the shares. The queries pass through it first.
const PITCH = OCTETS + 1u;
const SHARES = KEYS * PITCH;
const SHARES_PITCH = KEYS / 8u + 1u;
var<workgroup> stage: array<Staged, (SHARES + TILE * SHARES_PITCH) * SPREAD>;
// For each slice, its part of the tile's scores, or as many of its sums.
const SCORES_PITCH = KEYS + 4u;
const SLICE_SCORES = TILE * SCORES_PITCH;
var<workgroup> scores: array<f32, SLICES * SLICE_SCORES>;

// The last block in which a top was raised. It has four words so as not to put the arrays out of alignment.
//
// Apple's compiler may carry a thread's own store to such a flag across a barrier, in place of loading it. So on Metal
// the flag is atomic, and decides only what is done between barriers, never whether they are reached.
# if is_metal
var<workgroup> raised_in: array<atomic<u32>, 4>;
fn note_raise(block: u32) { atomicStore(&raised_in[0], block); }
fn last_raise() -> u32 {
    workgroupBarrier();
    return atomicLoad(&raised_in[0]);
}
# else
var<workgroup> raised_in: vec4u;
fn note_raise(block: u32) { raised_in = vec4u(block); }
fn last_raise() -> u32 { return workgroupUniformLoad(&raised_in).x; }
# endif

fn values_at(octet: u32) -> Right { return coopLoadT<Right>(&stage[octet * SPREAD], PITCH * SPREAD); }
fn sums_at(at: u32) -> Sums { return coopLoadT<Sums>(&scores[at], SCORES_PITCH); }

// Threads that are left over repeat the first ones, and write nothing.
fn own_row() -> u32 { return thread / LANES % TILE; }
fn is_writer() -> bool { return thread < TILE * LANES; }

// Where this thread's part of its token's row starts in `scores`.
fn own_scores(slice: u32) -> u32 { return slice * SLICE_SCORES + own_row() * SCORES_PITCH + thread % LANES * 4u * OWN_QUADS; }
fn own_quad(slice: u32, quad: u32) -> vec4f {
    let at = own_scores(slice) + 4u * quad;
    return vec4f(scores[at], scores[at + 1u], scores[at + 2u], scores[at + 3u]);
}

// Positions from `end` on may never have been written, so the last stands in for them.
# macro fetch(name, first)
    # for turn in range(turns)
    {
        let at = ({{ turn }}u * THREADS + thread) % (KEYS * OCTETS);
        let slot = slot_of(tile.first, key_head, min({{ first }} + at / OCTETS, end - 1u));
        {{ name }}_{{ turn }} = {{ name }}_octet(slot, at % OCTETS);
    }
    # endfor
# endmacro

# macro put(name)
    # for turn in range(turns)
    {
        let at = ({{ turn }}u * THREADS + thread) % (KEYS * OCTETS);
        put_octet(at + at / OCTETS, f16_octet({{ name }}_{{ turn }}));
    }
    # endfor
# endmacro

// Puts the sums of `KEYS` columns in `scores`, or takes them back.
# macro move_sums(outwards, condition="true")
    workgroupBarrier();
    # for it in range(depth)
    if piece == {{ it // across }}u && team < TEAMS && {{ condition }} {
        # if outwards
        coopStoreT(sums_{{ it }}, &scores[team_scores + {{ it % across }}u * SIDE], SCORES_PITCH);
        # else
        sums_{{ it }} = sums_at(team_scores + {{ it % across }}u * SIDE);
        # endif
    }
    # endfor
    workgroupBarrier();
# endmacro

fn run() {
    let head = group % args.heads;
    let key_head = head / (args.heads / args.key_heads);
    // The tiles with the most positions start first.
    let tile = tile_of((args.groups - 1u - group) / args.heads, TILE);
    if tile.count == 0u || tile.sequence < args.singles {
        return;
    }
    thread %= THREADS;
    let team = thread / subgroup_size;
    let team_row = team % TEAMS / SLICES * SIDE;
    let team_octet = team % SLICES * SLICE_OCTETS;
    let team_scores = team % SLICES * SLICE_SCORES + team_row * SCORES_PITCH;
    let begin = window_start(positions[tile.first]);
    let end = window_end(tile.first + tile.count - 1u);
    let token = tile.first + min(own_row(), tile.count - 1u);
    let seen = vec2u(window_start(positions[token]), window_end(token));
    # for turn in range(turns)
    var keys_{{ turn }}: vec4u;
    var values_{{ turn }}: vec4u;
    # endfor
    {{ fetch("keys", "begin") }}
    {{ fetch("values", "begin") }}

    for (var at = thread; at < SIDE * SCORES_PITCH; at += THREADS) {
        scores[at] = 0.0;
    }
    note_raise(NONE);
    # for it in range(depth)
    var queries_{{ it }}: Left;
    # endfor
    for (var done = 0u; done < TILE; done += KEYS) {
        workgroupBarrier();
        for (var at = thread; at < KEYS * 2u * OCTETS; at += THREADS) {
            let row = at / (2u * OCTETS);
            let start = ((tile.first + min(done + row, tile.count - 1u)) * args.heads + head) * 2u * OCTETS;
            put_quad(2u * row * PITCH + at % (2u * OCTETS), saturated_words(q[start + at % (2u * OCTETS)]));
        }
        workgroupBarrier();
        if team_row - done < KEYS {
            # for it in range(depth)
            queries_{{ it }} = left_at((team_row - done) * PITCH + team_octet + {{ it }}u * SIDE / 8u, PITCH);
            # endfor
        }
    }
    let zeros = sums_at(0u);
    # for it in range(depth)
    var sums_{{ it }} = zeros;
    # endfor

    var top = NO_SCORE;
    var mass = 0.0;
    for (var first = begin; first < end; first += KEYS) {
        workgroupBarrier();
        {{ put("keys") }}
        workgroupBarrier();
        {{ fetch("keys", "first + KEYS") }}
        for (var key = 0u; key < KEYS && team < TEAMS; key += {{ unrolled }}u * SIDE) {
            # for column in range(unrolled)
            var block_{{ column }} = zeros;
            # endfor
            # for it in range(depth)
            #   for column in range(unrolled)
            block_{{ column }} = multiply_add(
                queries_{{ it }},
                right_at((key + {{ column }}u * SIDE) * PITCH + team_octet + {{ it }}u * SIDE / 8u, PITCH),
                block_{{ column }}
            );
            #   endfor
            # endfor
            # for column in range(unrolled)
            coopStoreT(block_{{ column }}, &scores[team_scores + key + {{ column }}u * SIDE], SCORES_PITCH);
            # endfor
        }
        workgroupBarrier();
        {{ put("values") }}
        {{ fetch("values", "first + KEYS") }}

        var own: array<vec4f, OWN_QUADS>;
        var highest = vec4f(NO_SCORE);
        for (var quad = 0u; quad < OWN_QUADS; quad++) {
            let others = first + 4u * (thread % LANES * OWN_QUADS + quad) + vec4u(0u, 1u, 2u, 3u);
            let products = own_quad(0u, quad) {% for slice in range(1, SLICES) %}+ own_quad({{ slice }}u, quad) {% endfor %};
            let scored = capped(products * args.scale) {{ "+ biases_at(token, vec4u(head), others)" if relative_bias }};
            own[quad] = select(vec4f(2.0 * NO_SCORE), scored, sees(seen, others));
            highest = max(highest, own[quad]);
        }
        let block_top = value_of(team_max(key_of(max(max(highest.x, highest.y), max(highest.z, highest.w))), LANES));
        var kept = 1.0;
        if block_top > top + SLACK {
            kept = exp(top - block_top);
            top = block_top;
            note_raise(first);
        }
        mass *= kept;
        for (var quad = 0u; quad < OWN_QUADS; quad++) {
            let shares = exp(own[quad] - top);
            mass += total(shares);
            if is_writer() {
                put_quad(2u * (SHARES + own_row() * SHARES_PITCH) + thread % LANES * OWN_QUADS + quad, f16_words(shares));
            }
        }

        let is_raised = last_raise() == first && first > begin;
        if {{ "first > begin" if is_metal else "is_raised" }} {
            for (var piece = 0u; piece * KEYS < HEAD_DIM / SLICES; piece++) {
                {{ move_sums(true, "is_raised") }}
                for (var at = 0u; at < SLICES * 4u * OWN_QUADS && is_raised && is_writer(); at++) {
                    scores[own_scores(at % SLICES) + at / SLICES] *= kept;
                }
                {{ move_sums(false, "is_raised") }}
            }
        }
        for (var done = 0u; done < KEYS && team < TEAMS; done += {{ unrolled }}u * SIDE) {
            # for row in range(unrolled)
            {
                let key = done + {{ row }}u * SIDE;
                let shares = left_at(SHARES + team_row * SHARES_PITCH + key / 8u, SHARES_PITCH);
                let start = key * PITCH + team_octet;
                # for it in range(depth)
                sums_{{ it }} = multiply_add(shares, values_at(start + {{ it }}u * SIDE / 8u), sums_{{ it }});
                # endfor
            }
            # endfor
        }
    }

    mass = with_sink(team_sum(mass, LANES), top, head);
    for (var piece = 0u; piece * KEYS < HEAD_DIM / SLICES; piece++) {
        {{ move_sums(true) }}
        for (var turn = 0u; turn < SLICES * OWN_QUADS; turn++) {
            let slice = turn / OWN_QUADS;
            let quad = turn % OWN_QUADS;
            let at = piece * KEYS / 4u + thread % LANES * OWN_QUADS + quad;
            if thread / LANES < tile.count && at < 2u * SLICE_OCTETS {
                out[2u * ((token * args.heads + head) * OCTETS + slice * SLICE_OCTETS) + at] = own_quad(slice, quad) / mass;
            }
        }
    }
}

// What every shader starts with: its constants, arguments and buffers, and an entry point that calls its `run`.
# if half
enable f16;
# endif
# if short
enable wgpu_int16;
# endif
# if SIDE is defined
enable wgpu_cooperative_matrix;
# endif

# for name, value in constants
const {{ name }} = {{ value }}u;
# endfor

struct Args {
    // Of the whole launch, of which a dispatch may be only a part.
    groups: u32,
    first_group: u32,
    # for name, kind, _ in args
    {{ name }}: {{ kind }},
    # endfor
}
var<immediate> given_args: Args;
var<private> args: Args;

# for name, kind, element in buffers
#   set binding = loop.index0
#   include "buffer"
# endfor

var<private> group: u32;
// Numbered so that each subgroup's threads are consecutive.
var<private> thread: u32;
var<private> subgroup_size: u32;

# include "numbers"
# include "teams"
# include file

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) place: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    # if MOST_SUBGROUP > 1
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_size) size: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    # else
    @builtin(local_invocation_index) lane: u32,
    # endif
) {
    args = given_args;
    // The driver folds these, and WGSL need not evaluate what they are used in.
    # for name, _, fixed in args if fixed is not none
    args.{{ name }} = {{ fixed }}u;
    # endfor
    group = args.first_group + place.y * grid.x + place.x;
    # if MOST_SUBGROUP > 1
    // The bounds make it a constant on most GPUs.
    subgroup_size = clamp(size, LEAST_SUBGROUP, MOST_SUBGROUP);
    thread = subgroup * subgroup_size + lane;
    // wgpu cannot ask for full subgroups. Without them nothing is written, so the self-check takes the plain variant.
    if subgroups * subgroup_size != THREADS {
        return;
    }
    # else
    subgroup_size = 1u;
    thread = lane;
    # endif
    if group < args.groups {
        run();
    }
}

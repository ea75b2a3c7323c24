// A change of basis. A workgroup takes TILE columns of a row, which are whole blocks of the Hadamard transform, and does
// the butterflies in workgroup memory.

var<workgroup> tile: array<f32, TILE>;

fn run() {
    let row = group / args.tiles;
    let first = group % args.tiles * TILE;
    let count = min(TILE, args.width - first);
    for (var at = thread; at < count; at += THREADS) {
        let column = first + at;
        let source = {{ "min(u32(order_at(column)), args.inputs - 1u)" if order else "column" }};
        tile[at] = x_at(row * args.inputs + source) * {{ "signs_at(column) * " if signs }}args.scale;
    }
    for (var stride = 1u; stride < args.block; stride *= 2u) {
        workgroupBarrier();
        for (var pair = thread; pair < count / 2u; pair += THREADS) {
            let low = 2u * pair - (pair & (stride - 1u));
            let a = tile[low];
            let b = tile[low + stride];
            tile[low] = a + b;
            tile[low + stride] = a - b;
        }
    }
    workgroupBarrier();
    for (var at = thread; at < count; at += THREADS) {
        out_set(row * args.width + first + at, tile[at]);
    }
}

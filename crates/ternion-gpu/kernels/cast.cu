// From one float type to another. Defines: INPUT, OUTPUT.

KERNEL(256) cast(const INPUT* x, OUTPUT* out, u32 rows, u32 width) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * width) out[at] = round_to<OUTPUT>(to_float(x[at]));
}

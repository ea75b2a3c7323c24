// Reads memory as fast as the device can, for the benchmark's denominator.

KERNEL(512) read_all(const uint4* memory, u32* sink, u64 count) {
    wait_for_inputs();
    u32 mixed = 0;
    _Pragma("unroll 4") FOR_EACH_ELEMENT(at, count) {
        uint4 words = memory[at];
        mixed ^= words.x ^ words.y ^ words.z ^ words.w;
    }
    // The compiler cannot rule this out, so it has to keep the loads.
    if (mixed == 0x9e3779b9u) *sink = mixed;
}

// Copies between the device and pinned host memory.

KERNEL(256) copy_words(u32* to, const u32* from, u64 count) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, count) to[at] = from[at];
}

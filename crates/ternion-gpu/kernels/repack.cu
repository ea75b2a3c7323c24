// Gathers a matrix's rows from the CPU's panels, by the table of `Repacking` in ternion-gpu-common.
//
// A thread writes 16 bytes of a row. Neighbouring threads have the 16 rows of a panel, so they read its lines together.

KERNEL(256) repack(
    uint4* to, const u16* from, const u32* places, u32 all_panels, u32 panels, u32 rows, u32 chunks, u32 panel_halves,
    u32 fp8_words
) {
    wait_for_inputs();
    u32 lane = threadIdx.x % 16, chunk = blockIdx.x * 16 + threadIdx.x / 16;
    if (chunk >= chunks) return;
    Pack<u32, 8> own = ((const Pack<u32, 8>*)places)[chunk];
    for (u32 panel = blockIdx.y; panel < all_panels; panel += gridDim.y) {
        u32 row = panel % panels * 16 + lane;
        if (row >= rows) continue;
        const u16* halves = from + (u64)panel * panel_halves;
        Pack<u32, 4> words = {};
        UNROLL for (u32 i = 0; i < 8; i++) {
            u32 place = own.at[i];
            if (place != ~0u) words.at[i / 2] |= (u32)halves[(place >> 1) + (lane << (place & 1))] << (i % 2 * 16);
        }
        if (fp8_words > 0) {
            UNROLL for (u32 i = 0; i < 4; i++) {
                u32 word = words.at[i];
                u32 firsts = (word >> 8 & 0x00800080u) | (word >> 7 & 0x007f007fu);
                u32 seconds = (word & 0x40004000u) << 1 | (word & 0x007f007fu) << 8;
                words.at[i] = 4 * chunk < fp8_words ? firsts | seconds : __float_as_uint(__uint_as_float(word) / 256);
            }
        }
        ((Pack<u32, 4>*)to)[((u64)(panel / panels) * rows + row) * chunks + chunk] = words;
    }
}

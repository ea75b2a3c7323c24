// Token masks, in place. A thread takes a logit. Defines: NO_MASK.

KERNEL(256) mask(float* logits, const u32* choices, const u32* masks, u32 rows, u32 vocabulary, u32 words) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * vocabulary) {
        u32 choice = choices[at / vocabulary], token = at % vocabulary;
        if (choice != NO_MASK && !(masks[(u64)choice * words + token / 32] >> token % 32 & 1)) logits[at] = MINUS_INFINITY;
    }
}

// Sequences that go on from the state that the one before them leaves in this step. Each of them has one token.

fn continues(sequence: u32) -> bool {
    return sequence > 0u && sequence < args.sequences && slots[2u * sequence] == slots[2u * sequence - 1u];
}

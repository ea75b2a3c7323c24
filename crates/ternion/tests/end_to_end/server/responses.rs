//! What OpenAI's responses have beyond the other protocols.

//! Tokenizers of both families, written to temporary files, under templates and streams.

mod fixture;
mod stream;
mod template;
mod tokenizer;

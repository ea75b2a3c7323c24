//! Tokenizers of both families, written to temporary files, under templates and streams.

mod dialect;
mod fixture;
mod limits;
mod spelling;
mod stop;
mod stream;
mod template;
mod tokenizer;

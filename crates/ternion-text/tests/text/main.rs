//! Tokenizers of both families, written to temporary files, under templates and streams.

mod answer;
mod dialect;
mod fixture;
mod forms;
mod grammar;
mod limits;
mod spelling;
mod stop;
mod stream;
mod template;
mod tokenizer;
mod tools;

//! Streams a story: `cargo run --release --example generate -- models/story-bitnet "Tell me about a fox."`

use std::io::Write;

use ternion::{Model, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let name = arguments.next().unwrap_or("models/story-bitnet".into());
    let prompt = arguments.next().unwrap_or("Tell me a story about a brave fox.".into());

    let mut model = Model::load(&name)?;
    eprintln!("running on {}", model.device());

    let mut stdout = std::io::stdout();
    for piece in model.generate(&Request::chat(prompt).max_tokens(200).temperature(0.7).seed(1))? {
        write!(stdout, "{}", piece?)?;
        stdout.flush()?;
    }
    Ok(writeln!(stdout)?)
}

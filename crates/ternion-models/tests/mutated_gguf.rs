//! Whatever a GGUF header says, it is refused or its model is read: nothing panics, and nothing large is allocated.

mod watched;

use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use ternion_models::{Checkpoint, record};

/// Every fixture that is one file.
fn fixtures() -> Vec<PathBuf> {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../ternion/tests/data");
    let files = data.read_dir().unwrap().map(|entry| entry.unwrap().path().join("model.gguf"));
    let mut files: Vec<_> = files.filter(|file| file.exists()).collect();
    files.sort();
    files
}

/// Where the names of keys and tensors end. The types, sizes and offsets follow those.
fn ends_of_names(bytes: &[u8]) -> Vec<usize> {
    let end = |at: usize| {
        let len = usize::try_from(u64::from_le_bytes(*bytes[at..].first_chunk()?)).ok()?;
        let name = bytes[at + 8..].get(..len).filter(|name| name.contains(&b'.'))?;
        name.iter().all(u8::is_ascii_graphic).then_some(at + 8 + len)
    };
    (0..8192).filter_map(end).collect()
}

fn mutate(rng: &mut Rng, bytes: &mut [u8], ends: &[usize]) {
    // The keys come first, and are favoured: most changes to a tensor's entry are refused alike.
    let among = rng.usize(1..=ends.len());
    let end = ends[rng.usize(..among)];
    let number = match rng.u8(..4) {
        0 => rng.u64(..45),
        1 => (1u64 << rng.u32(..64)).wrapping_add_signed(rng.i64(-1..=1)),
        2 => rng.choice([0.0, -1.0, 1e-40, 1e38, f32::INFINITY, f32::NAN]).unwrap().to_bits().into(),
        _ => u64::MAX,
    };
    let (at, len) = match rng.u8(..4) {
        0 => (rng.usize(..end), 1),
        1 => (end + 4 * rng.usize(..10), rng.choice([4, 8]).unwrap()),
        _ => (end + 4, 4),
    };
    bytes[at..][..len].copy_from_slice(&number.to_le_bytes()[..len]);
}

fn reads(path: &Path) -> bool {
    let Ok(checkpoint) = Checkpoint::open(path) else { return false };
    let plan = record(&checkpoint.config, &*checkpoint.weights);
    plan.is_ok_and(|plan| plan.graph.matrices().iter().all(|matrix| matrix.read().is_ok()))
}

#[test]
fn mutated_headers_are_refused_or_read() {
    let mut rng = Rng::with_seed(0);
    let copy = tempfile::NamedTempFile::new().unwrap();
    let mut outcomes = Vec::new();
    for fixture in fixtures() {
        assert!(reads(&fixture), "{}", fixture.display());
        let original = fs::read(&fixture).unwrap();
        let ends = ends_of_names(&original);
        for round in 0..watched::rounds() {
            let mut bytes = original.clone();
            (0..rng.u8(1..3)).for_each(|_| mutate(&mut rng, &mut bytes, &ends));
            fs::write(&copy, bytes).unwrap();
            outcomes
                .push(watched::survive(|| reads(copy.path()), format_args!("{}, round {round}", fixture.display())));
        }
    }
    watched::assert_mixed(&outcomes);
}

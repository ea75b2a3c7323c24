//! Holds a launch's arguments to its kernel's declaration: their names, their order, their types and their offsets.
//!
//! A driver takes the arguments as bytes, so a mismatch would otherwise be a wrong answer or a stray write. To be read
//! here, a kernel's parameters and its structs' fields are declared one by one, as `TYPE name` or `TYPE name[COUNT]`.

use ternion_plan::{DType, Error, Result};

use crate::driver::TensorMap;
use crate::launch::{Arg, Argument, Launch};
use crate::source::Source;

/// A pointer or a number among a kernel's parameters.
struct Field {
    parent: Option<&'static str>,
    name: &'static str,
    type_name: &'static str,
    offset: usize,
}

pub fn check(launch: &Launch) -> Result<()> {
    let Launch { source, entry, args, .. } = launch;
    let refusal = |problem: String| Error::Invalid(format!("the arguments of the kernel {entry} are wrong: {problem}"));
    if launch.links.is_empty() {
        let declarations = parameters(source, entry).ok_or_else(|| refusal("it is not declared".into()))?;
        return check_against(source, declarations, args).map_err(refusal);
    }
    // A macro declares a chain's first parameter, as one struct for each link.
    let declarations = parameters(source, entry).and_then(|all| all.split_once(',')).map_or("", |(_, rest)| rest);
    let own = &args[launch.links.iter().map(|link| link.args.len()).sum()..];
    let mut of_links = launch.links.iter().map(|link| check_against(&link.source, "Link links", &link.args));
    of_links.try_for_each(|checked| checked).and_then(|()| check_against(source, declarations, own)).map_err(refusal)
}

fn check_against(source: &Source, declarations: &'static str, args: &[Argument]) -> Result<(), String> {
    let mut fields = Vec::new();
    let mut total = 0;
    flatten(source, declarations.split(','), None, &mut total, &mut fields)?;
    if fields.len() != args.len() {
        return Err(format!("it takes {}, and is given {}", fields.len(), args.len()));
    }
    let mut end = 0_usize;
    for (field, &Argument { parent, name, arg }) in fields.iter().zip(args) {
        if (parent, name) != (field.parent, field.name) {
            return Err(format!("`{name}` of {parent:?} is in the place of `{}` of {:?}", field.name, field.parent));
        }
        if !fits(source, arg, field.type_name) {
            return Err(format!("`{name}` is a {}, and is given {arg:?}", field.type_name));
        }
        // A launch aligns each argument to its own size, and knows nothing of the padding around a struct.
        let size = size_of_type(field.type_name).unwrap_or(1);
        if field.offset != aligned(end, size) {
            return Err(format!("`{name}` comes after a struct's padding"));
        }
        end = field.offset + size;
    }
    if end != total {
        return Err("the last struct has padding".into());
    }
    Ok(())
}

/// What stands between the parentheses of a kernel.
fn parameters(source: &Source, entry: &str) -> Option<&'static str> {
    let opening = format!(" {entry}(");
    source.files().find_map(|text| {
        let mut kernels = text.match_indices("\nKERNEL(").map(|(at, _)| &text[at + 1..]);
        let kernel = kernels.find(|kernel| kernel.lines().next().is_some_and(|line| line.contains(&opening)))?;
        Some(kernel.split_once(&opening)?.1.split_once(')')?.0)
    })
}

/// The declarations of a struct's fields, which come before its functions.
fn struct_fields(source: &Source, name: &str) -> Option<impl Iterator<Item = &'static str> + use<>> {
    let opening = format!("\nstruct {name} {{\n");
    let (_, body) = source.files().find_map(|text| text.split_once(&opening))?;
    let lines = body.lines().map(str::trim).filter(|line| !line.starts_with("//"));
    Some(lines.map_while(|line| line.strip_suffix(';').filter(|line| !line.contains(['(', '}']))))
}

/// Lays `declarations` out from `offset` on, as C does. Every struct among them has a pointer, and is aligned like one.
fn flatten(
    source: &Source,
    declarations: impl Iterator<Item = &'static str>,
    parent: Option<&'static str>,
    offset: &mut usize,
    fields: &mut Vec<Field>,
) -> Result<(), String> {
    for declaration in declarations.map(str::trim) {
        let unreadable = || format!("`{declaration}` cannot be read");
        let (type_name, name) =
            declaration.trim_start_matches("const __grid_constant__ ").rsplit_once(' ').ok_or_else(unreadable)?;
        let (name, count) = match name.strip_suffix(']').and_then(|array| array.split_once('[')) {
            Some((name, count)) => (name, count.parse().map_err(|_| unreadable())?),
            None => (name, 1),
        };
        for _ in 0..count {
            if let Some(size) = size_of_type(type_name) {
                fields.push(Field { parent, name, type_name, offset: aligned(*offset, size) });
                *offset = aligned(*offset, size) + size;
            } else {
                *offset = offset.next_multiple_of(size_of::<u64>());
                let inner = struct_fields(source, type_name).ok_or_else(unreadable)?;
                flatten(source, Vec::from_iter(inner).into_iter(), parent.or(Some(name)), offset, fields)?;
                *offset = offset.next_multiple_of(size_of::<u64>());
            }
        }
    }
    Ok(())
}

fn aligned(offset: usize, size: usize) -> usize {
    offset.next_multiple_of(size.min(TensorMap::ALIGNMENT))
}

/// `None` for a struct that has fields to check.
fn size_of_type(type_name: &str) -> Option<usize> {
    match type_name {
        "u32" | "float" => Some(4),
        "TensorMap" => Some(size_of::<TensorMap>()),
        _ => (type_name == "u64" || type_name.ends_with('*')).then_some(8),
    }
}

fn fits(source: &Source, arg: Arg, type_name: &str) -> bool {
    let pointee = type_name.strip_suffix('*').map(|pointee| pointee.trim_start_matches("const "));
    match arg {
        Arg::Value(value) => pointee.is_some_and(|it| element_type(source.definition(it).unwrap_or(it)) == value.dtype),
        Arg::Weight(_) => type_name == "const char*",
        Arg::Counters => type_name == "u32*",
        Arg::Workspace(_) | Arg::Pointer(_) => pointee.is_some(),
        Arg::Wide(_) => type_name == "u64",
        Arg::Word(_) | Arg::RowsOf(_) | Arg::Sequences | Arg::Singles | Arg::Counted => type_name == "u32",
        Arg::Map(..) | Arg::Encoded(_) => type_name == "TensorMap",
        Arg::Float(_) => type_name == "float",
    }
}

/// The type of a value that a pointer to this may point into. A plan keeps records, such as settings, as words.
fn element_type(pointee: &str) -> DType {
    match pointee {
        "float" | "f32" => DType::F32,
        "f16" => DType::F16,
        "bf16" => DType::BF16,
        "i8" => DType::I8,
        _ => DType::U32,
    }
}

#[cfg(test)]
mod tests {
    use ternion_plan::{Rows, Value};

    use super::*;
    use crate::launch::{args, fields_of};

    const TEXT: &str = "
struct Pair {
    // A comment.
    const INPUT* x;
    u32 width;

    __device__ u32 twice() const { return 2 * width; }
};
KERNEL(32) first(Pair pair, float* out, u32 rows,
                 float scale) {}
KERNEL(32) padded(Pair pair, u32 rows) {}
";

    #[test]
    fn a_wrong_name_order_type_count_or_offset_is_refused() {
        let value = |dtype| Value { id: 0, rows: Rows::Tokens, width: 1, dtype };
        let outcome = |entry, x: DType, rest: Vec<Argument>| {
            let args = [fields_of("pair", args![x: value(x), width: 1_usize]), rest].concat();
            let source = Source::new(&[("test.cu", TEXT)]).define("INPUT", DType::F16);
            check(&Launch::new(source, entry, 32, args, |_| [1, 1]))
                .err()
                .map(|why| why.to_string())
                .unwrap_or_default()
        };
        let out = value(DType::F32);
        let rows = Arg::Sequences;
        assert_eq!(outcome("first", DType::F16, args![out, rows, scale: 1.0_f32]), "");
        for (entry, x, rest, words) in [
            ("first", DType::BF16, args![out, rows, scale: 1.0_f32], "`x` is a const INPUT*"),
            ("first", DType::F16, args![out, scale: 1.0_f32, rows], "in the place of `rows`"),
            ("first", DType::F16, args![out, rows, scale: rows], "`scale` is a float"),
            ("first", DType::F16, args![out, rows], "takes 5"),
            ("padded", DType::F16, args![rows], "padding"),
            ("absent", DType::F16, args![rows], "not declared"),
        ] {
            assert!(outcome(entry, x, rest).contains(words), "{words}");
        }
    }
}

//! Finds what a `$ref` names within its own document. Nothing is ever fetched.

use std::collections::HashMap;

use serde_json::Value;

pub struct References<'a> {
    root: &'a Value,
    /// The schemas that have an id or an anchor, by that.
    named: HashMap<String, &'a Value>,
    /// For each object, by its address, the nearest one around it that has an id.
    bases: HashMap<*const Value, &'a Value>,
}

impl<'a> References<'a> {
    pub fn new(root: &'a Value) -> Self {
        let mut references = Self { root, named: HashMap::new(), bases: HashMap::new() };
        references.collect(root, root);
        references
    }

    fn collect(&mut self, value: &'a Value, mut base: &'a Value) {
        for keyword in ["$id", "id", "$anchor", "$dynamicAnchor"] {
            let Some(name) = value.get(keyword).and_then(Value::as_str) else { continue };
            let name = if keyword.ends_with("nchor") { format!("#{name}") } else { name.trim_end_matches('#').into() };
            if !name.starts_with('#') {
                base = value;
                self.named.entry(file_name(&name).into()).or_insert(value);
            }
            self.named.insert(name, value);
        }
        if value.get("$ref").is_some() {
            self.bases.insert(value, base);
        }
        let items = value.as_array().into_iter().flatten();
        for inner in items.chain(value.as_object().into_iter().flat_map(|entries| entries.values())) {
            self.collect(inner, base);
        }
    }

    /// What `reference` names, if it stands in the schema `from`.
    pub fn resolve(&self, reference: &str, from: &Value) -> Option<&'a Value> {
        let (document, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return self.named.get(reference).or_else(|| self.named.get(&format!("#{fragment}"))).copied();
        }
        let pointer = if fragment == "/" { String::new() } else { percent_decode(fragment) };
        if document.is_empty() {
            // Generators nest whole documents without moving their pointers, and put ids on parts that are none.
            let base = self.bases.get(&std::ptr::from_ref(from)).copied().unwrap_or(self.root);
            return base.pointer(&pointer).or_else(|| self.root.pointer(&pointer));
        }
        let relative = || self.named.get(file_name(document)).filter(|_| !document.contains("://"));
        self.named.get(document).or_else(relative)?.pointer(&pointer)
    }
}

fn file_name(uri: &str) -> &str {
    uri.rsplit('/').next().unwrap_or(uri)
}

fn percent_decode(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        match piece.get(..2).and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
            Some(byte) => bytes.extend([byte].into_iter().chain(piece[2..].bytes())),
            None => bytes.extend([b'%'].into_iter().chain(piece.bytes())),
        }
    }
    String::from_utf8_lossy(&bytes).into()
}

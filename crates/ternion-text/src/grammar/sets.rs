//! Keeps the items of an array distinct, which no context-free grammar can.
//!
//! The items so far are kept in a trie, without white space. A node is spent once every item that could pass through it
//! has been written, and no token may lead to such a node. So an item is turned away where it can still become another.

use std::sync::Arc;

use serde_json::Value;

use super::automaton::{Automaton, State};

/// What the items of one kind of set can be, without white space.
#[derive(Clone)]
pub struct Items {
    pub automaton: Automaton,
    /// Whether the automaton has all of them, so that an array with any other item is no such set.
    pub is_complete: bool,
}

#[derive(Clone)]
pub struct Sets {
    /// What the items of each kind of set can be. A copy shares those that it has not used.
    kinds: Vec<Option<Arc<Items>>>,
    /// Those that the answer is inside of. One array is here more than once if it may be of several kinds.
    open: Vec<Set>,
}

impl Sets {
    pub fn new(kinds: Vec<Option<Items>>) -> Self {
        Self { kinds: kinds.into_iter().map(|kind| kind.map(Arc::new)).collect(), open: Vec::new() }
    }

    /// Takes the next byte of the answer, with which the parser learned that sets of the kinds `opened` have begun.
    pub fn push(&mut self, byte: u8, opened: impl Iterator<Item = usize>) {
        let mut opened: Vec<_> =
            opened.filter_map(|kind| Some(Set::new(kind, Arc::make_mut(self.kinds[kind].as_mut()?)))).collect();
        // It learns a byte late where a tag could begin with the bracket too.
        if byte != b'[' {
            self.open.append(&mut opened);
        }
        self.open
            .retain_mut(|set| self.kinds[set.kind].as_mut().is_some_and(|items| set.push(byte, Arc::make_mut(items))));
        self.open.append(&mut opened);
    }

    /// Whether only a token with one of JSON's signs could be refused, since each open item already differs from the rest.
    pub fn is_only_at_signs(&self) -> bool {
        self.open.iter().all(|set| set.cursor.node.is_none() || set.trie.len() == 1)
    }

    /// Whether a token with these bytes may come next.
    pub fn takes(&self, bytes: &[u8]) -> bool {
        // A set is only known once its bracket is taken, so no token may both open an array and go on to its second item.
        let inside = bytes.iter().position(|&byte| byte == b'[').map_or(&[][..], |at| &bytes[at + 1..]);
        let skips_ahead = inside.first() != Some(&b']') && inside.contains(&b',');
        !skips_ahead && self.open.iter().all(|set| set.takes(bytes))
    }
}

#[derive(Clone, Default)]
struct Node {
    children: Vec<(u8, usize)>,
    /// The items that pass through it.
    items: usize,
    is_end: bool,
    is_spent: bool,
}

#[derive(Clone)]
struct Set {
    kind: usize,
    /// The root is first.
    trie: Vec<Node>,
    /// The arrays and objects so far, since objects are equal whatever their order.
    containers: Vec<Value>,
    /// Whether another item can follow the one that is being written.
    has_room: bool,
    item: Vec<u8>,
    /// What is left of the automaton after `item`.
    state: State,
    /// Whether the array would be no set after all, if `item` ended here.
    is_foreign: bool,
    cursor: Cursor,
}

/// A place in an item.
#[derive(Clone, Copy)]
struct Cursor {
    /// It is none once the item differs from all before it.
    node: Option<usize>,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    follows_digit: bool,
}

/// What a byte is to the array.
#[derive(PartialEq)]
enum Role {
    Content,
    /// The last byte of an item that is an array or an object.
    ContainerEnd,
    Space,
    Comma,
    End,
}

impl Cursor {
    const START: Self = Self { node: Some(0), depth: 0, is_in_string: false, is_escaped: false, follows_digit: false };

    fn push(&mut self, byte: u8, trie: &[Node]) -> Role {
        let mut role = Role::Content;
        if self.is_in_string {
            self.is_in_string = self.is_escaped || byte != b'"';
            self.is_escaped = !self.is_escaped && byte == b'\\';
        } else {
            match byte {
                b' ' | b'\n' | b'\t' => return Role::Space,
                b',' if self.depth == 0 => return Role::Comma,
                b']' | b'}' if self.depth == 0 => return Role::End,
                b']' | b'}' => {
                    self.depth -= 1;
                    role = if self.depth == 0 { Role::ContainerEnd } else { role };
                }
                b'[' | b'{' => self.depth += 1,
                b'"' => self.is_in_string = true,
                _ => {}
            }
        }
        self.follows_digit = byte.is_ascii_digit();
        self.node = self.node.and_then(|node| child(trie, node, byte));
        role
    }
}

fn child(trie: &[Node], node: usize, byte: u8) -> Option<usize> {
    trie[node].children.iter().find(|(label, _)| *label == byte).map(|&(_, child)| child)
}

impl Set {
    fn new(kind: usize, items: &mut Items) -> Self {
        let state = items.automaton.start;
        let has_room = items.automaton.has_more_than(state, 1);
        Self {
            kind,
            trie: vec![Node::default()],
            containers: Vec::new(),
            has_room,
            item: Vec::new(),
            state,
            is_foreign: false,
            cursor: Cursor::START,
        }
    }

    fn takes(&self, bytes: &[u8]) -> bool {
        let mut cursor = self.cursor;
        for (at, &byte) in bytes.iter().enumerate() {
            let role = cursor.push(byte, &self.trie);
            let node = cursor.node.map(|node| &self.trie[node]);
            let is_repeat = node.is_some_and(|node| node.is_end);
            let is_refused = match role {
                // Only a number can go on from a whole item.
                Role::Content => node.is_some_and(|node| node.is_spent) || is_repeat && !cursor.follows_digit,
                Role::ContainerEnd => serde_json::from_slice(&[&self.item, &bytes[..=at]].concat())
                    .is_ok_and(|container: Value| self.containers.contains(&container)),
                // It would end a number, which may have been the last thing that could differ.
                Role::Space => cursor.follows_digit && node.is_some(),
                Role::Comma if at == 0 && self.is_foreign => return true,
                // The next item needs a trie that has this one.
                Role::Comma => return !is_repeat && self.has_room && bytes[at + 1..].trim_ascii().is_empty(),
                Role::End => return !is_repeat,
            };
            if is_refused {
                return false;
            }
        }
        true
    }

    /// False once the array has ended, or has turned out to be another choice of a union.
    fn push(&mut self, byte: u8, items: &mut Items) -> bool {
        match self.cursor.push(byte, &self.trie) {
            Role::Content | Role::ContainerEnd => {
                self.item.push(byte);
                self.state = items.automaton.step(self.state, byte);
                self.is_foreign = items.is_complete && !items.automaton.accepts(self.state);
            }
            Role::Space => {}
            Role::Comma if self.is_foreign => return false,
            Role::Comma => self.finish_item(&mut items.automaton),
            Role::End => return false,
        }
        !items.is_complete || self.state != State::NO_MATCH
    }

    fn finish_item(&mut self, items: &mut Automaton) {
        let item = std::mem::take(&mut self.item);
        self.cursor = Cursor::START;
        self.state = items.start;
        self.containers.extend(serde_json::from_slice(&item).ok().filter(|it: &Value| it.is_array() || it.is_object()));
        let mut path = vec![(0, items.start)];
        for byte in item {
            let (node, state) = path[path.len() - 1];
            let next = child(&self.trie, node, byte).unwrap_or_else(|| {
                let next = self.trie.len();
                self.trie[node].children.push((byte, next));
                self.trie.push(Node::default());
                next
            });
            path.push((next, items.step(state, byte)));
        }
        let (last, state) = path[path.len() - 1];
        self.trie[last].is_end = true;
        // The automaton may lack some, such as those that are recursive.
        if !items.accepts(state) {
            return;
        }
        let mut may_be_spent = true;
        for (node, state) in path.into_iter().rev() {
            let node = &mut self.trie[node];
            node.items += 1;
            may_be_spent = may_be_spent && !items.has_more_than(state, node.items);
            node.is_spent = may_be_spent;
        }
        self.has_room = items.has_more_than(items.start, self.trie[0].items + 1);
    }
}

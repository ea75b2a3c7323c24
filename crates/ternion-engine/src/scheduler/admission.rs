//! Who has the seats and the blocks.
//!
//! The sequences of one request are a *group*, and a sequence's *rank* is how many of its group run before it. A lower
//! rank goes first, and among equals an earlier turn. That one order decides who is admitted and who is preempted, so
//! groups get equal numbers of seats. A sequence displaces only those of a higher rank, which cannot displace it in
//! return, and the first in the order is never displaced at all.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use super::{Scheduler, Sequence};
use crate::{Event, SequenceId};

/// See [`crate::Request::group`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GroupId {
    Alone(SequenceId),
    Shared(u64),
}

#[derive(Default)]
pub struct Group {
    pub waiting: BTreeSet<SequenceId>,
    pub running: usize,
    /// The tokens that its sequences have been granted outside of decode.
    pub prefilled: usize,
    /// When one of them last started. The next goes behind all that were waiting then, so groups take turns where they
    /// outnumber the seats.
    last_start: u64,
}

/// A sequence's place in the order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    rank: usize,
    turn: u64,
    id: SequenceId,
}

impl Scheduler {
    /// A sequence that becomes long has other keys for all of its tokens, so it computes them again.
    pub(super) fn restart_the_newly_long(&mut self) {
        let resources = self.resources;
        let is_newly_long =
            |it: &Sequence| !it.salt.is_long && it.ready() > 0 && resources.is_long(it.fed + it.ready());
        while let Some((&id, _)) = self.running.iter().find(|(_, sequence)| is_newly_long(sequence)) {
            self.preempt(id);
            self.waiting.entry(id).and_modify(|sequence| sequence.salt.is_long = true);
        }
    }

    pub(super) fn make_room_to_decode(&mut self) {
        while !self.running.values_mut().all(|it| {
            let tokens = it.fed + it.ready();
            self.cache.reserve(&mut it.holding, it.images.horizon(it.fed), tokens)
        }) {
            let last = self.places().max().expect("one of them could not grow");
            self.preempt(last.id);
        }
    }

    pub(super) fn admit(&mut self, events: &mut impl Extend<(SequenceId, Event)>) {
        if self.waiting.is_empty() {
            return;
        }
        let largest_group = self.groups.values().map(|group| group.running).max().unwrap_or(0);
        // A full batch of single sequences is the usual state of a busy engine, whose steps then allocate nothing.
        if self.running.len() >= self.resources.seats && largest_group <= 1 {
            return;
        }
        let firsts = self.groups.values().filter_map(|it| Some(self.place_of(*it.waiting.first()?, it.running)));
        let mut queue: BinaryHeap<_> = firsts.map(Reverse).collect();
        // Seats that are kept for sequences which start once the shared part of their prompt is in the cache.
        let mut kept_seats = 0;
        // A sequence that was just displaced may have a token in flight, and cannot come back without it.
        let mut displaced_rank = usize::MAX;
        while let Some(Reverse(place)) = queue.pop().filter(|Reverse(place)| place.rank < displaced_rank) {
            let has_seat = self.running.len() + kept_seats < self.resources.seats;
            let may_displace = self.resources.serves && largest_group > place.rank + 1;
            if !has_seat && !may_displace {
                break;
            }
            let sequence = &self.waiting[&place.id];
            let group = sequence.group;
            if self.resources.serves && self.running.range_mut(..place.id).any(|(_, older)| older.lead(sequence)) {
                if !has_seat {
                    continue;
                }
                kept_seats += 1;
            } else {
                if may_displace {
                    let Some(victims) = self.victims_for(place, has_seat) else { break };
                    for victim in victims {
                        self.preempt(victim.id);
                        displaced_rank = victim.rank;
                    }
                }
                if !self.start(place, events) {
                    break;
                }
            }
            let next = self.groups[&group].waiting.range(place.id..).find(|&&id| id != place.id);
            queue.extend(next.map(|&id| Reverse(self.place_of(id, place.rank + 1))));
        }
    }

    /// The place of a waiting sequence.
    fn place_of(&self, id: SequenceId, rank: usize) -> Place {
        let sequence = &self.waiting[&id];
        let last_start = if sequence.started { 0 } else { self.groups[&sequence.group].last_start };
        Place { rank, turn: sequence.turn.max(last_start), id }
    }

    /// Those of the running sequences.
    fn places(&self) -> impl Iterator<Item = Place> {
        let mut counts = BTreeMap::new();
        self.running.iter().map(move |(&id, sequence)| {
            let count = counts.entry(sequence.group).or_insert(0);
            *count += 1;
            Place { rank: *count - 1, turn: sequence.turn, id }
        })
    }

    /// With a block to spare for each sequence that grows, a new one is not preempted again at once.
    fn spare_blocks(&self) -> usize {
        self.running.values().filter(|sequence| sequence.may_grow()).count()
    }

    /// The fewest sequences, from the last on, that must give way to the one at `place`. `None` if all of a higher rank
    /// would not be enough, so that nobody is displaced in vain.
    fn victims_for(&self, place: Place, has_seat: bool) -> Option<Vec<Place>> {
        let sequence = &self.waiting[&place.id];
        let found = sequence.find_in(&self.cache);
        let mut shortfall = self.cache.shortfall(&found, sequence.tokens.len(), self.spare_blocks());
        let mut outranked: BinaryHeap<_> = self.places().filter(|other| other.rank > place.rank).collect();
        let mut yield_of = self.cache.yields(&found);
        let mut victims = Vec::new();
        while shortfall != [0; 2] || (!has_seat && victims.is_empty()) {
            let last = outranked.pop()?;
            let victim = &self.running[&last.id];
            for (lacking, freed) in shortfall.iter_mut().zip(yield_of(&victim.holding)) {
                *lacking = lacking.saturating_sub(freed + usize::from(victim.may_grow()));
            }
            victims.push(last);
        }
        Some(victims)
    }

    /// Moves a sequence into the batch, unless the blocks are lacking.
    fn start(&mut self, Place { id, turn, .. }: Place, events: &mut impl Extend<(SequenceId, Event)>) -> bool {
        let spare = self.spare_blocks();
        let sequence = self.waiting.get_mut(&id).expect("it is waiting");
        if !sequence.admit(&mut self.cache, spare) {
            return false;
        }
        let group = self.groups.get_mut(&sequence.group).expect("a group lasts as long as its sequences");
        group.waiting.remove(&id);
        group.running += 1;
        if !std::mem::replace(&mut sequence.started, true) {
            self.clock += 1;
            group.last_start = self.clock;
            sequence.turn = turn;
            self.totals.prompt_tokens += sequence.tokens.len() as u64;
            self.totals.cached_tokens += sequence.fed as u64;
            events.extend([(id, Event::Started { cached: sequence.fed })]);
        }
        self.running.extend(self.waiting.remove_entry(&id));
        true
    }

    fn preempt(&mut self, id: SequenceId) {
        let mut sequence = self.running.remove(&id).expect("it is running");
        sequence.evict(&mut self.cache);
        let group = self.groups.get_mut(&sequence.group).expect("a group lasts as long as its sequences");
        group.waiting.insert(id);
        group.running -= 1;
        self.waiting.insert(id, sequence);
        self.totals.preemptions += 1;
    }
}

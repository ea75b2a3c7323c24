//! Lets several back ends take turns with one set of threads, so that they never fight over the cores.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use ternion_host::Node;
use ternion_plan::Result;

use crate::placement::Placement;
use crate::pool::{Crew, Pool};

/// The threads that a back end computes with. Clones share them, and the first back end starts them.
#[derive(Clone)]
pub struct Threads {
    count: Option<usize>,
    rota: Arc<Rota>,
}

#[derive(Default)]
struct Rota {
    state: Mutex<State>,
    changed: Condvar,
    /// Those who have a ticket, and not yet the crew.
    waiting: AtomicUsize,
}

#[derive(Default)]
struct State {
    /// Of the crew, once it has been started.
    placement: Option<Arc<Placement>>,
    /// Absent while someone has it.
    crew: Option<Crew>,
    tickets_given: u64,
    tickets_served: u64,
}

impl Threads {
    /// By default there is one for each core that this process may use, but for those that are far slower than the rest.
    pub fn new(count: Option<usize>) -> Self {
        Self { count, rota: Arc::default() }
    }

    /// Starts them unless they run already, and tells where they are.
    pub(crate) fn start(&self, nodes: &[Node]) -> Result<Arc<Placement>> {
        let mut state = self.state();
        if let Some(placement) = &state.placement {
            return Ok(placement.clone());
        }
        let size = self.count.unwrap_or_else(|| ternion_host::default_threads(nodes).min(Pool::MAX_THREADS));
        let crew = state.crew.insert(Crew::new(nodes, size)?);
        let placement = crew.placement();
        Ok(state.placement.insert(placement).clone())
    }

    /// Waits behind those who asked earlier.
    pub(crate) fn take(&self) -> Crew {
        let mut state = self.state();
        let ticket = state.tickets_given;
        state.tickets_given += 1;
        self.rota.waiting.fetch_add(1, Relaxed);
        loop {
            let is_served = state.tickets_served == ticket;
            if let Some(crew) = state.crew.take_if(|_| is_served) {
                state.tickets_served += 1;
                self.rota.waiting.fetch_sub(1, Relaxed);
                return crew;
            }
            state = self.rota.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }

    pub(crate) fn give_back(&self, crew: Crew) {
        self.state().crew = Some(crew);
        if self.are_wanted() {
            self.rota.changed.notify_all();
        }
    }

    pub(crate) fn are_wanted(&self) -> bool {
        self.rota.waiting.load(Relaxed) > 0
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.rota.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[test]
fn a_pool_that_never_pauses_still_lets_another_have_turns_and_the_two_never_overlap() {
    use std::sync::atomic::AtomicBool;

    let threads = Threads::new(Some(2));
    let (owner, is_done) = (AtomicUsize::new(0), AtomicBool::new(false));
    let job = |pool: &mut Pool, id: usize| {
        pool.run(1, |_| {
            assert_eq!(owner.swap(id, Relaxed), 0);
            std::thread::yield_now();
            assert_eq!(owner.swap(0, Relaxed), id);
        });
    };
    let [mut greedy, mut modest] = [(); 2].map(|()| Pool::on(&threads).unwrap());
    job(&mut greedy, 1);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                job(&mut greedy, 1);
            }
        });
        (0..5).for_each(|_| job(&mut modest.turn(), 2));
        is_done.store(true, Relaxed);
    });
}

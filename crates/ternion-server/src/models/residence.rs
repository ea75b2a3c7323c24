//! Which models are loaded, within a budget of memory for each device.
//!
//! One thread loads them, in the order in which they were first asked for. If a model does not fit, those used least
//! recently *leave*: they finish the requests that they have, and their new ones wait in line behind it. So no request
//! is cut off, and no model waits for ever. All who wait for a model are let in together.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use tokio::sync::oneshot;

use super::KeepAlive;

/// A model that has been sized, and has taken no memory yet.
pub struct Prepared<M> {
    /// What it will take of each device, as far as it uses them.
    pub bytes: Vec<u64>,
    /// Loads it, or says why it cannot.
    pub load: Box<dyn FnOnce() -> Result<M, String>>,
}

pub trait Loader: Send + 'static {
    type Model: Clone + Send + 'static;

    fn prepare(&self, name: &str) -> Result<Prepared<Self::Model>, String>;
    /// Returns once its memory is free.
    fn unload(&self, name: &str, model: Self::Model);
}

/// Keeps a model loaded until it is dropped.
pub struct Lease(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|release| release());
    }
}

#[derive(Clone)]
pub struct Resident<M> {
    pub model: M,
    pub bytes: Vec<u64>,
    users: usize,
    last_used: Instant,
    keep_alive: KeepAlive,
    is_leaving: bool,
    /// It leaves for good, whether or not its memory is needed.
    is_dismissed: bool,
}

impl<M> Resident<M> {
    /// How much longer it stays if it gets no more requests, unless that is for ever.
    pub fn time_left(&self) -> Option<Duration> {
        let idle = if self.users > 0 { Duration::ZERO } else { self.last_used.elapsed() };
        if self.is_dismissed { Some(Duration::ZERO) } else { self.keep_alive.0.map(|time| time.saturating_sub(idle)) }
    }

    fn has_expired(&self) -> bool {
        self.users == 0 && self.time_left() == Some(Duration::ZERO)
    }

    fn takes_requests(&self) -> bool {
        !self.is_leaving && !self.is_dismissed
    }
}

struct Waiter<M> {
    keep_alive: Option<KeepAlive>,
    reply: oneshot::Sender<Result<(M, Lease), String>>,
}

struct State<M> {
    residents: BTreeMap<String, Resident<M>>,
    /// Each model that is waited for, once.
    line: VecDeque<(String, Vec<Waiter<M>>)>,
    is_closed: bool,
}

struct Shared<M> {
    state: Mutex<State<M>>,
    changed: Condvar,
    budgets: Vec<u64>,
    keep_alive: KeepAlive,
}

pub struct Residence<M>(Arc<Shared<M>>);

impl<M: Clone + Send + 'static> Residence<M> {
    /// `keep_alive` applies until a request names another time.
    pub fn start(loader: impl Loader<Model = M>, budgets: Vec<u64>, keep_alive: KeepAlive) -> io::Result<Self> {
        let state = Mutex::new(State { residents: BTreeMap::new(), line: VecDeque::new(), is_closed: false });
        let shared = Arc::new(Shared { state, changed: Condvar::new(), budgets, keep_alive });
        let its_own = shared.clone();
        // Reading a model needs as much stack as it has on the main thread.
        thread::Builder::new().name("ternion-loader".into()).stack_size(8 << 20).spawn(move || its_own.run(&loader))?;
        Ok(Self(shared))
    }

    /// Waits until the model is loaded. Dropping the future gives up the place in line.
    pub async fn lease(&self, name: &str, keep_alive: Option<KeepAlive>) -> Result<(M, Lease), String> {
        let (reply, leased) = oneshot::channel();
        {
            let mut state = self.0.state();
            if let Some(resident) = state.residents.get_mut(name).filter(|resident| resident.takes_requests()) {
                return Ok(self.0.lend(name, resident, keep_alive));
            }
            let waiter = Waiter { keep_alive, reply };
            match state.line.iter_mut().find(|(wanted, _)| wanted == name) {
                Some((_, waiters)) => waiters.push(waiter),
                None => state.line.push_back((name.into(), vec![waiter])),
            }
        }
        self.0.changed.notify_one();
        leased.await.unwrap_or_else(|_| Err("the server is stopping".into()))
    }

    /// Has each model that this `applies` to unloaded, once its requests are done.
    pub fn dismiss(&self, applies: impl Fn(&str, &M) -> bool) {
        for (_, resident) in self.0.state().residents.iter_mut().filter(|(name, it)| applies(name, &it.model)) {
            resident.is_dismissed = true;
            self.0.changed.notify_one();
        }
    }

    /// What `describe` says of each model that is loaded, and is not just about to be unloaded.
    pub fn residents<T>(&self, describe: impl Fn(&str, &Resident<M>) -> T) -> Vec<T> {
        let state = self.0.state();
        state.residents.iter().filter(|(_, it)| !it.has_expired()).map(|(name, it)| describe(name, it)).collect()
    }

    /// The requests that wait for their model.
    pub fn waiting(&self) -> usize {
        self.0.state().line.iter().flat_map(|(_, waiters)| waiters).filter(|it| !it.reply.is_closed()).count()
    }
}

impl<M> Drop for Residence<M> {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.is_closed = true;
        let residents = std::mem::take(&mut state.residents);
        drop(state);
        self.0.changed.notify_one();
        drop(residents);
    }
}

impl<M> Shared<M> {
    fn state(&self) -> MutexGuard<'_, State<M>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What the loader's thread does next, with the state unlocked.
enum Task<M> {
    Answer(Vec<(Waiter<M>, (M, Lease))>),
    Unload(String, M),
    Prepare(String),
    Load,
}

impl<M: Clone + Send + 'static> Shared<M> {
    fn lend(self: &Arc<Self>, name: &str, resident: &mut Resident<M>, keep_alive: Option<KeepAlive>) -> (M, Lease) {
        resident.users += 1;
        resident.last_used = Instant::now();
        resident.keep_alive = keep_alive.unwrap_or(resident.keep_alive);
        let (shared, name) = (self.clone(), name.to_owned());
        let release = move || {
            if let Some(resident) = shared.state().residents.get_mut(&name) {
                resident.users -= 1;
                resident.last_used = Instant::now();
                if resident.users == 0 {
                    shared.changed.notify_one();
                }
            }
        };
        (resident.model.clone(), Lease(Some(Box::new(release))))
    }

    fn run(self: &Arc<Self>, loader: &impl Loader<Model = M>) {
        // The model at the front of the line.
        let mut next: Option<(String, Prepared<M>)> = None;
        while let Some(task) = self.next_task(&mut next) {
            match task {
                // A lease that nobody takes is dropped here, which needs the lock.
                Task::Answer(answers) => {
                    answers.into_iter().for_each(|(waiter, lent)| drop(waiter.reply.send(Ok(lent))))
                }
                Task::Unload(name, model) => loader.unload(&name, model),
                Task::Prepare(name) => match unless_panic(|| loader.prepare(&name)) {
                    Ok(prepared) => next = Some((name, prepared)),
                    Err(why) => self.refuse(&name, &why),
                },
                Task::Load => {
                    let Some((name, Prepared { bytes, load })) = next.take() else { continue };
                    match unless_panic(load) {
                        Ok(model) => self.move_in(name, model, bytes),
                        Err(why) => self.refuse(&name, &why),
                    }
                }
            }
        }
    }

    /// Waits until there is one. `None` ends the thread.
    fn next_task(self: &Arc<Self>, next: &mut Option<(String, Prepared<M>)>) -> Option<Task<M>> {
        /// Those who give up their place in line say nothing, and a model may be leaving for their sake.
        const LOOK_AGAIN: Duration = Duration::from_millis(200);
        let mut state = self.state();
        while !state.is_closed {
            state.line.retain_mut(|(_, waiters)| {
                waiters.retain(|waiter| !waiter.reply.is_closed());
                !waiters.is_empty()
            });
            // One that waits to be unloaded and loaded again holds up no other.
            let first = state.line.iter().map(|(name, _)| name).find(|it| !state.residents.contains_key(*it)).cloned();
            next.take_if(|(name, _)| Some(&*name) != first.as_ref());
            state.choose_leavers(next.as_ref().map_or(&[], |(_, prepared)| &prepared.bytes), &self.budgets);

            let State { residents, line, .. } = &mut *state;
            let is_open = |name: &String| residents.get(name).is_some_and(Resident::takes_requests);
            if let Some((name, waiters)) =
                line.iter().position(|(name, _)| is_open(name)).and_then(|at| line.remove(at))
            {
                let resident = residents.get_mut(&name)?;
                let answer = |waiter: Waiter<M>| {
                    let lent = self.lend(&name, resident, waiter.keep_alive);
                    (waiter, lent)
                };
                return Some(Task::Answer(waiters.into_iter().map(answer).collect()));
            }
            let can_go = |_: &String, it: &mut Resident<M>| it.has_expired() || it.is_leaving && it.users == 0;
            if let Some((name, resident)) = residents.extract_if(.., can_go).next() {
                return Some(Task::Unload(name, resident.model));
            }
            match first {
                Some(name) if next.is_none() => return Some(Task::Prepare(name)),
                Some(_) if !residents.values().any(|resident| resident.is_leaving) => return Some(Task::Load),
                Some(_) | None => {}
            }
            let expiries = residents.values().filter(|resident| resident.users == 0).filter_map(Resident::time_left);
            let timeout = expiries.chain((!line.is_empty()).then_some(LOOK_AGAIN)).min().unwrap_or(Duration::MAX);
            state = self.changed.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner).0;
        }
        None
    }

    fn move_in(&self, name: String, model: M, bytes: Vec<u64>) {
        let (last_used, keep_alive) = (Instant::now(), self.keep_alive);
        let resident =
            Resident { model, bytes, users: 0, last_used, keep_alive, is_leaving: false, is_dismissed: false };
        self.state().residents.insert(name, resident);
    }

    fn refuse(&self, name: &str, why: &str) {
        let mut state = self.state();
        let place = state.line.iter().position(|(wanted, _)| wanted == name);
        for waiter in place.and_then(|place| state.line.remove(place)).into_iter().flat_map(|(_, waiters)| waiters) {
            drop(waiter.reply.send(Err(why.into())));
        }
    }
}

impl<M> State<M> {
    /// Marks those that must leave for `wanted` more bytes to fit, and no others.
    fn choose_leavers(&mut self, wanted: &[u64], budgets: &[u64]) {
        let mut residents = Vec::from_iter(self.residents.values_mut());
        // Idle ones go first. One that is busy and has begun to leave goes on with that, or it might never be done.
        residents.sort_by_key(|it| (!it.is_dismissed, it.users > 0, !it.is_leaving, it.last_used));
        // What is left of each budget, or how far it is exceeded.
        let mut left = Vec::from_iter(budgets.iter().map(|&bytes| i128::from(bytes)));
        let add = |left: &mut [i128], bytes: &[u64], sign: i128| {
            left.iter_mut().zip(bytes).for_each(|(left, &bytes)| *left += sign * i128::from(bytes));
        };
        add(&mut left, wanted, -1);
        residents.iter().for_each(|resident| add(&mut left, &resident.bytes, -1));
        for resident in &mut residents {
            resident.is_leaving = left.iter().zip(&resident.bytes).any(|(&left, &bytes)| left < 0 && bytes > 0);
            add(&mut left, &resident.bytes, resident.is_leaving.into());
        }
        // A large one that came later may have made room enough for a small one to stay.
        for resident in residents.iter_mut().rev().filter(|resident| resident.is_leaving) {
            if left.iter().zip(&resident.bytes).all(|(&left, &bytes)| left >= bytes.into()) {
                resident.is_leaving = false;
                add(&mut left, &resident.bytes, -1);
            }
        }
    }
}

/// A model that meets a bug as it loads must fail only its own requests.
fn unless_panic<T>(work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    let bug = |_| Err("Ternion met a bug of its own, which standard error describes".into());
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(bug)
}

//! The open connections. When there are too many, the one that has kept the server waiting longest is closed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::time::timeout;

/// Each may hold the buffer of a request's unfinished headers, whether or not it has the key.
const MAX_WAITING: usize = 2048;
/// Requests with a body leave this many connections to the rest, so that `/health` is always answered.
const RESERVED: usize = 32;
/// A connection is not closed before it has had this long to send its request.
const GRACE: Duration = Duration::from_millis(250);

pub struct Connections {
    limit: usize,
    table: Mutex<Table>,
    one_closed: Notify,
}

#[derive(Default)]
struct Table {
    open: usize,
    /// Those that wait for their client to send or to read, by a ticket that grows with time.
    waiting: BTreeMap<u64, (Instant, Arc<Notify>)>,
    last_ticket: u64,
}

/// One open connection.
pub struct Connection {
    all: Arc<Connections>,
    /// Its key among the waiting, or the one that it last had.
    ticket: Mutex<u64>,
    /// Tells its task to close it.
    pub close: Arc<Notify>,
}

/// Keeps a connection from being closed while the server works on its request.
pub struct Working(Arc<Connection>);

impl Connections {
    /// At most `limit` are open at once.
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit: limit.max(2), table: Mutex::default(), one_closed: Notify::new() })
    }

    /// Waits until there is room for one more.
    pub async fn open(self: &Arc<Self>) -> Arc<Connection> {
        loop {
            let one_closed = self.one_closed.notified();
            if self.take_room_or_close_one() {
                break;
            }
            let _ = timeout(GRACE / 4, one_closed).await;
        }
        let connection = Connection { all: self.clone(), ticket: Mutex::new(0), close: Arc::default() };
        connection.begin_waiting();
        Arc::new(connection)
    }

    /// True if there was room.
    fn take_room_or_close_one(&self) -> bool {
        let mut table = lock(&self.table);
        if table.open < self.limit && table.waiting.len() < MAX_WAITING {
            table.open += 1;
            return true;
        }
        if let Some(oldest) = table.waiting.first_entry().filter(|oldest| oldest.get().0.elapsed() >= GRACE) {
            oldest.remove().1.notify_one();
        }
        false
    }
}

impl Connection {
    /// Puts it last in the order in which waiting connections are closed.
    pub fn begin_waiting(&self) {
        let mut table = lock(&self.all.table);
        let mut ticket = lock(&self.ticket);
        table.waiting.remove(&ticket);
        table.last_ticket += 1;
        *ticket = table.last_ticket;
        table.waiting.insert(*ticket, (Instant::now(), self.close.clone()));
    }

    /// `None` if it would take one of the reserved connections.
    pub fn begin_work(self: &Arc<Self>) -> Option<Working> {
        let mut table = lock(&self.all.table);
        if table.open - table.waiting.len() >= self.all.limit - RESERVED.min(self.all.limit / 2) {
            return None;
        }
        table.waiting.remove(&lock(&self.ticket));
        Some(Working(self.clone()))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut table = lock(&self.all.table);
        table.waiting.remove(&lock(&self.ticket));
        table.open -= 1;
        self.all.one_closed.notify_waiters();
    }
}

impl Drop for Working {
    fn drop(&mut self) {
        self.0.begin_waiting();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

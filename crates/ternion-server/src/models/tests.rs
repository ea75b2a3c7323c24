//! Residence, with models that are only their sizes.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{sleep, timeout};

use super::KeepAlive;
use super::residence::{Loader, Prepared, Residence};

/// A model's name ends in its size on each device, with commas between. The log has `+name` and `-name`.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    fn take(&self) -> String {
        std::mem::take(&mut *self.0.lock().unwrap()).join(" ")
    }
}

impl Loader for Log {
    type Model = ();

    fn prepare(&self, name: &str) -> Result<Prepared<()>, String> {
        let bytes = name[1..].split(',').map(str::parse).collect::<Result<_, _>>().map_err(|_| "it has no size")?;
        let (log, name) = (self.clone(), name.to_owned());
        let load = move || {
            assert!(!name.starts_with('!'), "a bug that this test is after");
            log.0.lock().unwrap().push(format!("+{name}"));
            Ok(())
        };
        Ok(Prepared { bytes, load: Box::new(load) })
    }

    fn unload(&self, name: &str, (): ()) {
        self.0.lock().unwrap().push(format!("-{name}"));
    }
}

fn start(budget: u64) -> (Log, Residence<()>) {
    let log = Log::default();
    (log.clone(), Residence::start(log, vec![budget; 2], KeepAlive::FOREVER).unwrap())
}

async fn eventually(mut holds: impl FnMut() -> bool) {
    let poll = async {
        while !holds() {
            sleep(Duration::from_millis(1)).await;
        }
    };
    timeout(Duration::from_secs(60), poll).await.unwrap();
}

#[tokio::test]
async fn the_least_recently_used_give_way_and_no_more_than_must() {
    let (log, residence) = start(10);
    for name in ["a4", "b4", "c1", "a4", "d4", "c1", "e9"] {
        drop(residence.lease(name, None).await.unwrap());
    }
    assert_eq!(log.take(), "+a4 +b4 +c1 -b4 +d4 -a4 -d4 +e9");
    // The small one is older, but the large one has to go anyway.
    drop(residence.lease("f5", None).await.unwrap());
    assert_eq!(log.take(), "-e9 +f5");
}

#[tokio::test]
async fn a_busy_model_finishes_its_requests_and_its_next_ones_wait_behind_the_newcomer() {
    let (log, residence) = start(10);
    let running = residence.lease("a6", None).await.unwrap();
    let mut newcomer = pin!(residence.lease("b6", None));
    assert!(newcomer.as_mut().now_or_never().is_none());
    eventually(|| residence.lease("a6", None).now_or_never().is_none()).await;
    let mut later = pin!(residence.lease("a6", None));
    assert!(later.as_mut().now_or_never().is_none());
    assert_eq!(log.take(), "+a6");

    drop(running);
    let newcomer = newcomer.await.unwrap();
    assert!(later.as_mut().now_or_never().is_none());
    assert_eq!(log.take(), "-a6 +b6");
    drop(newcomer);
    later.await.unwrap();
    assert_eq!(log.take(), "-b6 +a6");
}

#[tokio::test]
async fn a_model_stays_if_the_one_that_needed_its_memory_is_no_longer_wanted() {
    let (log, residence) = start(10);
    let _running = residence.lease("a6", None).await.unwrap();
    let mut newcomer = Box::pin(residence.lease("b6", None));
    assert!(newcomer.as_mut().now_or_never().is_none());
    eventually(|| residence.lease("a6", None).now_or_never().is_none()).await;
    drop(newcomer);
    residence.lease("a6", None).await.unwrap();
    assert_eq!(log.take(), "+a6");
}

#[tokio::test]
async fn a_model_expires_only_once_it_is_idle_and_one_that_fails_harms_no_other() {
    let (log, residence) = start(10);
    let running = residence.lease("a1", Some(KeepAlive::NOT_AT_ALL)).await.unwrap();
    drop(residence.lease("b1", None).await.unwrap());
    assert_eq!(residence.lease("x", None).await.err().unwrap(), "it has no size");
    assert!(residence.lease("!1", None).await.err().unwrap().contains("bug"));
    assert_eq!(residence.residents(|name, _| name.to_owned()), ["a1", "b1"]);

    drop((running, residence.lease("b1", Some(KeepAlive::of_seconds(0.05))).await));
    eventually(|| log.0.lock().unwrap().len() == 4).await;
    assert_eq!(log.take(), "+a1 +b1 -a1 -b1");
}

#[tokio::test]
async fn a_dismissed_model_that_is_still_busy_holds_up_no_other() {
    let (log, residence) = start(10);
    let running = residence.lease("a1", None).await.unwrap();
    residence.dismiss(|_, ()| true);
    let mut again = pin!(residence.lease("a1", None));
    assert!(again.as_mut().now_or_never().is_none());
    timeout(Duration::from_secs(60), residence.lease("b1", None)).await.unwrap().unwrap();
    drop(running);
    again.await.unwrap();
    assert_eq!(log.take(), "+a1 +b1 -a1 +a1");
}

#[tokio::test]
async fn only_those_give_way_that_have_a_part_of_the_device_that_is_short() {
    let (log, residence) = start(10);
    for name in ["a3", "b2,8", "c2,3"] {
        drop(residence.lease(name, None).await.unwrap());
    }
    assert_eq!(log.take(), "+a3 +b2,8 -b2,8 +c2,3");
}

//! A bounded parallel map for jobs that block on disks, sockets and child processes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, mpsc};

use anyhow::Result;

/// A thread that panicked ends the program anyway, so a poisoned lock needs no error of its own.
pub fn held<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Results keep the order of `items`. After a failure no new item starts.
pub fn map<'a, T: Sync, R: Send>(
    workers: usize,
    items: &'a [T],
    work: impl Fn(&'a T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let mut done = Vec::new();
        loop {
            let position = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(position) else { return done };
            let result = work(item);
            if result.is_err() {
                next.store(items.len(), Ordering::Relaxed);
            }
            done.push((position, result));
        }
    };
    let mut results: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..workers.max(1).min(items.len())).map(|_| scope.spawn(worker)).collect();
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    results.sort_by_key(|(position, _)| *position);
    results.into_iter().map(|(_, result)| result).collect()
}

/// The result of `work`, if `check`, which runs meanwhile, passes.
pub fn beside<R>(check: impl FnOnce() -> Result<()> + Send, work: impl FnOnce() -> Result<R>) -> Result<R> {
    std::thread::scope(|scope| {
        let (checker, result) = (scope.spawn(check), work());
        checker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(result)
    })
}

/// Like `map` with `second`, which gets an item once `first` has had it. Each comes with its number of workers.
/// `first` begins at the position `start` and wraps around. Of the items that wait for `second`, the earliest goes first.
pub fn in_stages<T: Sync, R: Send>(
    items: &[T],
    start: usize,
    first: (usize, impl Fn(&T) -> Result<()> + Sync + Send),
    second: (usize, impl Fn(&T) -> Result<R> + Sync),
) -> Result<Vec<R>> {
    let (positions, waiting) = (&Vec::from_iter(0..items.len()), &Mutex::new(BTreeSet::new()));
    let ((arrived, arrivals), has_failed) = (mpsc::channel(), &AtomicBool::new(false));
    let (arrivals, (workers, prepare)) = (Mutex::new(arrivals), first);
    let prepare_all = move || {
        let one = |position: &usize| {
            if !has_failed.load(Ordering::Relaxed) {
                prepare(&items[*position])?;
                held(waiting).insert(*position);
                arrived.send(()).ok();
            }
            Ok(())
        };
        map(workers, &[&positions[start..], &positions[..start]].concat(), one)
            .map(drop)
            .inspect_err(|_| has_failed.store(true, Ordering::Relaxed))
    };
    let finish_one = |_: &usize| {
        let arrival = held(&arrivals).recv().ok().filter(|()| !has_failed.load(Ordering::Relaxed));
        let position = arrival.and_then(|()| held(waiting).pop_first());
        let result = position.map(|position| Ok((position, second.1(&items[position])?))).transpose();
        result.inspect_err(|_: &anyhow::Error| has_failed.store(true, Ordering::Relaxed))
    };
    let results = beside(prepare_all, || map(second.0, positions, finish_one))?;
    Ok(BTreeMap::from_iter(results.into_iter().flatten()).into_values().collect())
}

#[test]
fn stages_keep_the_order_and_report_a_failure_of_either() {
    let run = |first: u32, second: u32| {
        let unless = |bad: u32, item: &u32| if *item == bad { Err(anyhow::anyhow!("{bad}")) } else { Ok(item * 2) };
        in_stages(
            &Vec::from_iter(0..50),
            20,
            (3, |item: &u32| unless(first, item).map(drop)),
            (2, |item: &u32| unless(second, item)),
        )
    };
    assert_eq!(run(99, 99).unwrap(), Vec::from_iter((0..100).step_by(2)));
    assert_eq!([run(7, 99), run(99, 8)].map(|result| result.unwrap_err().to_string()), ["7", "8"]);
}

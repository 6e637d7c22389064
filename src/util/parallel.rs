//! A bounded parallel map for jobs that block on disks, sockets and child processes.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;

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

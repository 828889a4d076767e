//! Runs an iterator on a thread of its own, so that decoding a file overlaps with analysing it.

use std::{collections::VecDeque, iter, mem, panic, sync::mpsc, thread};

use tracer_model::cache::prefetch;

/// Items go over in batches, since waking a thread costs more than decoding a record.
const BATCH: usize = 512;
const QUEUED_BATCHES: usize = 2;
/// An item is in the other processor's cache, and is asked for this many turns before its own.
const FETCHED_AHEAD: usize = 3;

/// Only for items that are all there: it waits until it has a batch of them.
pub(super) fn ahead<T: Send + 'static>(
    mut items: impl Iterator<Item = T> + Send + 'static,
) -> impl Iterator<Item = T> + Send {
    let (sender, batches) = mpsc::sync_channel(QUEUED_BATCHES);
    // An emptied batch goes back, or the heap would shrink and grow again for each.
    let (returns, emptied) = mpsc::channel::<VecDeque<T>>();
    let mut thread = Some(thread::spawn(move || {
        loop {
            let mut batch = emptied.try_recv().unwrap_or_default();
            batch.extend(items.by_ref().take(BATCH));
            let is_last = batch.len() < BATCH;
            if sender.send(batch).is_err() || is_last {
                return;
            }
        }
    }));
    let mut batch = VecDeque::new();
    iter::from_fn(move || {
        while batch.is_empty() {
            let Ok(next) = batches.recv() else {
                // A thread that died must not pass for the end of the items.
                thread.take()?.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
                return None;
            };
            let _ = returns.send(mem::replace(&mut batch, next));
        }
        if let Some(item) = batch.get(FETCHED_AHEAD) {
            prefetch(item);
        }
        batch.pop_front()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_every_item_in_order() {
        for count in [0, 1, BATCH, 10 * BATCH + 1] {
            assert!(ahead(0..count).eq(0..count), "{count}");
        }
    }

    #[test]
    #[should_panic = "broken"]
    fn a_panic_is_not_an_end() {
        ahead((0..3).inspect(|_| panic!("broken"))).for_each(drop);
    }
}

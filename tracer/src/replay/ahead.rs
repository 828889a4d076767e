//! Runs an iterator on a thread of its own, so that decoding a file overlaps with analysing it.

use std::{panic, sync::mpsc, thread};

/// Items go over in batches, since waking a thread costs more than decoding a record.
const BATCH: usize = 256;
const QUEUED_BATCHES: usize = 2;

/// Only for items that are all there: it waits until it has a batch of them.
pub(super) fn ahead<T: Send + 'static>(
    mut items: impl Iterator<Item = T> + Send + 'static,
) -> impl Iterator<Item = T> + Send {
    let (sender, batches) = mpsc::sync_channel(QUEUED_BATCHES);
    let mut thread = Some(thread::spawn(move || {
        loop {
            let mut batch = Vec::with_capacity(BATCH);
            batch.extend(items.by_ref().take(BATCH));
            let is_last = batch.len() < BATCH;
            if sender.send(batch).is_err() || is_last {
                return;
            }
        }
    }));
    // A thread that died must not pass for the end of the items.
    let end = std::iter::from_fn(move || match thread.take()?.join() {
        Ok(()) => None,
        Err(cause) => panic::resume_unwind(cause),
    });
    batches.into_iter().flatten().chain(end)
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

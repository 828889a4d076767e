//! The user's terminal, for viptrace and the kubectl plugin: results on standard output, notices and a status line on
//! standard error, and the full screen of `top`.

pub mod console;
pub mod live_output;
pub mod results;
pub mod status;
mod stream_writer;
pub mod top;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use stream_writer::StdStream;

/// Takes the lock even if a thread has panicked with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

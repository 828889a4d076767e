//! A standard stream that is written by a thread of its own, so that a reader who stalls holds up nothing else.

use std::{
    collections::VecDeque,
    io::{self, Write},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

/// A slow reader shows that it is alive by taking this much.
const PIECE: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Output,
    Error,
}

impl Stream {
    pub(crate) fn write(self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Output => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
            Self::Error => io::stderr().write_all(bytes),
        }
    }
}

/// It may carry both streams, which then keep their order.
#[derive(Clone)]
pub(crate) struct Outlet(Arc<(Mutex<Queue>, Condvar)>);

struct Queue {
    pieces: VecDeque<(Stream, Vec<u8>)>,
    /// The bytes that have yet to be written, those of the piece in hand too.
    backlog: usize,
    /// Since when nothing has been written though there is something to write.
    waiting_since: Instant,
    /// The first that a write met.
    failure: Option<io::Error>,
}

impl Outlet {
    pub(crate) fn start() -> Self {
        let queue = Queue {
            pieces: VecDeque::new(),
            backlog: 0,
            waiting_since: Instant::now(),
            failure: None,
        };
        let outlet = Self(Arc::new((Mutex::new(queue), Condvar::new())));
        let writer = outlet.clone();
        thread::spawn(move || writer.run());
        outlet
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        loop {
            let waited = self.0.1.wait_while(self.lock(), |queue| queue.pieces.is_empty());
            let Some((stream, piece)) =
                waited.unwrap_or_else(PoisonError::into_inner).pieces.pop_front()
            else {
                continue;
            };
            let written = stream.write(&piece);
            let mut queue = self.lock();
            (queue.backlog, queue.waiting_since) = (queue.backlog - piece.len(), Instant::now());
            queue.failure = queue.failure.take().or(written.err());
            self.0.1.notify_all();
        }
    }

    /// It never waits.
    pub(crate) fn send(&self, stream: Stream, bytes: &[u8]) {
        let mut queue = self.lock();
        if queue.backlog == 0 {
            queue.waiting_since = Instant::now();
        }
        queue.backlog += bytes.len();
        queue.pieces.extend(bytes.chunks(PIECE).map(|piece| (stream, piece.to_vec())));
        self.0.1.notify_all();
    }

    pub(crate) fn backlog(&self) -> usize {
        self.lock().backlog
    }

    /// How long the reader has taken nothing, if there is anything to take.
    pub(crate) fn waited(&self) -> Option<Duration> {
        let queue = self.lock();
        (queue.backlog > 0).then(|| queue.waiting_since.elapsed())
    }

    pub(crate) fn failure(&self) -> io::Result<()> {
        self.lock()
            .failure
            .as_ref()
            .map_or(Ok(()), |error| Err(io::Error::new(error.kind(), error.to_string())))
    }

    /// Waits until the backlog is no more than this, and says whether it is. `gives_up` is asked now and then, with how
    /// long the reader has taken nothing.
    pub(crate) fn wait(&self, backlog: usize, gives_up: impl Fn(Duration) -> bool) -> bool {
        const GLANCE: Duration = Duration::from_millis(50);
        let mut queue = self.lock();
        while queue.backlog > backlog {
            if gives_up(queue.waiting_since.elapsed()) {
                return false;
            }
            queue = self.0.1.wait_timeout(queue, GLANCE).unwrap_or_else(PoisonError::into_inner).0;
        }
        true
    }
}

/// Whether standard output and standard error lead to the same terminal, pipe or file.
#[cfg(unix)]
pub(crate) fn are_streams_one() -> bool {
    use std::{
        fs::File,
        os::{fd::AsFd, unix::fs::MetadataExt},
    };
    let [output, error] =
        [io::stdout().as_fd().try_clone_to_owned(), io::stderr().as_fd().try_clone_to_owned()].map(
            |it| it.and_then(|it| File::from(it).metadata()).map(|it| (it.dev(), it.ino())).ok(),
        );
    output == error
}

#[cfg(not(unix))]
pub(crate) fn are_streams_one() -> bool {
    true
}

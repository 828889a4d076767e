//! A standard stream that is written by a thread of its own, so that a reader who stalls holds up nothing else.

use std::{
    collections::VecDeque,
    io::{self, Write},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

/// Writes are no larger than this, so that a slow reader can be told from one that has stalled.
const CHUNK: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StdStream {
    Stdout,
    Stderr,
}

impl StdStream {
    pub(crate) fn write(self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
            Self::Stderr => io::stderr().write_all(bytes),
        }
    }
}

/// It may carry both streams, which then keep their order.
#[derive(Clone)]
pub(crate) struct StreamWriter(Arc<(Mutex<WriteQueue>, Condvar)>);

struct WriteQueue {
    chunks: VecDeque<(StdStream, Vec<u8>)>,
    /// The bytes that have yet to be written, including the chunk that is being written.
    backlog: usize,
    /// Since when nothing has been written though there is something to write.
    waiting_since: Instant,
    /// The first error that a write returned.
    failure: Option<io::Error>,
}

impl StreamWriter {
    pub(crate) fn start() -> Self {
        let queue = WriteQueue {
            chunks: VecDeque::new(),
            backlog: 0,
            waiting_since: Instant::now(),
            failure: None,
        };
        let writer = Self(Arc::new((Mutex::new(queue), Condvar::new())));
        let background = writer.clone();
        thread::spawn(move || background.run());
        writer
    }

    fn lock(&self) -> MutexGuard<'_, WriteQueue> {
        crate::lock(&self.0.0)
    }

    fn run(&self) {
        loop {
            let queue = self.0.1.wait_while(self.lock(), |queue| queue.chunks.is_empty());
            let Some((stream, chunk)) =
                queue.unwrap_or_else(PoisonError::into_inner).chunks.pop_front()
            else {
                continue;
            };
            let written = stream.write(&chunk);
            let mut queue = self.lock();
            (queue.backlog, queue.waiting_since) = (queue.backlog - chunk.len(), Instant::now());
            queue.failure = queue.failure.take().or(written.err());
            self.0.1.notify_all();
        }
    }

    /// It never waits.
    pub(crate) fn send(&self, stream: StdStream, bytes: &[u8]) {
        let mut queue = self.lock();
        if queue.backlog == 0 {
            queue.waiting_since = Instant::now();
        }
        queue.backlog += bytes.len();
        queue.chunks.extend(bytes.chunks(CHUNK).map(|chunk| (stream, chunk.to_vec())));
        self.0.1.notify_all();
    }

    pub(crate) fn backlog(&self) -> usize {
        self.lock().backlog
    }

    /// How long the reader has taken nothing, if there is anything to take.
    pub(crate) fn stalled_for(&self) -> Option<Duration> {
        let queue = self.lock();
        (queue.backlog > 0).then(|| queue.waiting_since.elapsed())
    }

    pub(crate) fn failure(&self) -> io::Result<()> {
        let Some(error) = &self.lock().failure else { return Ok(()) };
        Err(io::Error::new(error.kind(), error.to_string()))
    }

    /// Waits until the backlog is no more than this, and says whether it is. `gives_up` is asked now and then, with how
    /// long the reader has taken nothing.
    pub(crate) fn wait(&self, backlog: usize, gives_up: impl Fn(Duration) -> bool) -> bool {
        const POLL_EVERY: Duration = Duration::from_millis(50);
        let mut queue = self.lock();
        while queue.backlog > backlog {
            if gives_up(queue.waiting_since.elapsed()) {
                return false;
            }
            queue =
                self.0.1.wait_timeout(queue, POLL_EVERY).unwrap_or_else(PoisonError::into_inner).0;
        }
        true
    }
}

/// Whether standard output and standard error lead to the same terminal, pipe or file.
#[cfg(unix)]
pub(crate) fn are_streams_same_file() -> bool {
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
pub(crate) fn are_streams_same_file() -> bool {
    true
}

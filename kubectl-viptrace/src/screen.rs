//! Output whose failure stops the trace in good order.
//!
//! The nodes' records must be read to their end all the same: a tracer cannot end while its records are
//! held up, and the capture would be cut short.

use std::{
    cell::RefCell,
    io::{self, Write},
    rc::Rc,
};

/// The first failure of the writers that it made.
#[derive(Default)]
pub(crate) struct Screen(Rc<RefCell<Option<io::Error>>>);

/// It never fails, and discards what comes after a failure.
pub(crate) struct Lenient<W> {
    inner: W,
    screen: Screen,
}

impl Screen {
    pub(crate) fn writer<W>(&self, inner: W) -> Lenient<W> {
        Lenient { inner, screen: Self(Rc::clone(&self.0)) }
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.0.borrow().is_some()
    }

    pub(crate) fn outcome(&self) -> io::Result<()> {
        self.0.take().map_or(Ok(()), Err)
    }

    fn attempt(&self, action: impl FnOnce() -> io::Result<()>) {
        if !self.has_failed() {
            self.0.replace(action().err());
        }
    }
}

impl<W: Write> Write for Lenient<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.screen.attempt(|| self.inner.write_all(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.screen.attempt(|| self.inner.flush());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_kept_for_the_end() {
        let (screen, mut room) = (Screen::default(), [0; 4]);
        let mut writer = screen.writer(&mut room[..]);
        write!(writer, "one").unwrap();
        assert!(!screen.has_failed());
        write!(writer, "two").unwrap();
        writer.flush().unwrap();
        assert_eq!(screen.outcome().unwrap_err().kind(), io::ErrorKind::WriteZero);
        assert_eq!(&room, b"onet");
    }
}

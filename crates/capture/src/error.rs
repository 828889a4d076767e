//! Why a capture, or a part of it, cannot be read.

use std::{fmt, io, path::PathBuf};

use super::{Skipped, VERSION};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Io(io::Error),
    #[error("it is empty; the trace that was to write it may not have started")]
    Empty,
    /// It is no capture at all. With what it looks like, and what to do about that.
    #[error("{0}")]
    Foreign(&'static str),
    /// viptrace wrote it, and its stamps are gone.
    #[error(
        "viptrace wrote it, and it has lost its packet comments, as by being saved as pcap; use the original"
    )]
    Unstamped,
    /// It is an ordinary capture with no IP packet, or of a link type that is not read.
    #[error("it holds no IP packet; check the filter that it was recorded with")]
    NoPackets,
    /// Any IP packet that it has is in a frame that cannot be read.
    #[error("it holds no IP packet that viptrace can read. {0}")]
    AllSkipped(Skipped),
    #[error(
        "its link type is {0}, and viptrace reads Ethernet, raw IP, PPP and Linux's cooked forms; \
         record with `tcpdump -i any`"
    )]
    LinkType(u16),
    /// One file of several cannot be read, and the others are.
    #[error("{0}")]
    PassedOver(Box<Error>),
    /// It is about this one of the files that are read as one. More records may follow.
    #[error("in {0}: {1}")]
    InFile(PathBuf, Box<Error>),
    /// These frames gave no record, and the others did.
    #[error("{0}")]
    Skipped(Skipped),
    /// A file that is not the last of its rotation ends within a frame.
    #[error("it ends in the middle of a frame")]
    CutShort,
    /// It may well be sound, and has more of something than is read.
    #[error("{0}")]
    OverLimit(Limit),
    #[error(
        "it is in version {0} of the capture format, and this viptrace reads up to version \
         {VERSION}; use a newer viptrace"
    )]
    Newer(u32),
    /// It ends before the trace begins.
    #[error("it was cut short before the trace began; get the whole file")]
    NoStart,
    /// It has observations, but not the notes that go before them.
    #[error(
        "its first frames, which describe the node, were removed, as by a display filter; use \
         the original, and filter with `viptrace read FILE TARGET`"
    )]
    Headless,
    #[error("its frames were shortened after it was written, as by `editcap -s`; use the original")]
    Shortened,
    #[error("it holds more than one trace; give each node's own capture")]
    SeveralTraces,
    #[error("it is damaged at byte {offset}: {what}; get another copy")]
    Damaged {
        /// Where the block starts, after any decompression.
        offset: u64,
        what: String,
    },
}

/// What bounds a reader's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    NoteBytes,
    Traces,
    Interfaces,
}

impl Limit {
    pub const fn value(self) -> usize {
        match self {
            Self::NoteBytes => 128 << 20,
            Self::Traces => 256,
            Self::Interfaces => 1 << 20,
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, advice) = match self {
            Self::NoteBytes => ("bytes in a note", "use the viptrace that wrote it"),
            Self::Traces => ("traces in a file", "give the files that it was merged from"),
            Self::Interfaces => {
                ("interfaces in a section", "give the files that it was merged from")
            }
        };
        write!(f, "it is over viptrace's limit of {} {what}; {advice}", self.value())
    }
}

/// What is wrong with a block, for a caller that knows where the block is.
pub(super) fn damaged(what: impl Into<String>) -> Error {
    Error::Damaged { offset: 0, what: what.into() }
}

impl Error {
    /// Whether its reader has nothing more to give.
    pub fn is_final(&self) -> bool {
        !matches!(self, Self::InFile(..) | Self::Skipped(_))
    }

    pub(super) fn in_file(self, path: PathBuf) -> Self {
        Self::InFile(path, Box::new(self))
    }

    pub(super) fn at(self, offset: u64) -> Self {
        match self {
            Self::Damaged { what, .. } => Self::Damaged { offset, what },
            other => other,
        }
    }
}

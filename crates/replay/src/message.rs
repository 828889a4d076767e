//! A replay's notices, warnings and errors. The sources' names in it are untrusted text.

use std::fmt;

use tracer_analysis::Notice;
use tracer_capture::{Error, Skipped};

#[derive(Debug)]
pub enum ReplayMessage {
    Notice(Notice),
    /// A trace is in two sources, and is read from the first.
    Twice {
        first: String,
        second: String,
    },
    Empty(String),
    Unreadable(String, Error),
    Skipped(String, Skipped),
}

impl ReplayMessage {
    /// The message for a source's error. It names the file that the error was in, if the source has several.
    pub fn about(source: &str, error: Error) -> Self {
        match error {
            Error::InFile(path, error) => Self::about(&path.display().to_string(), *error),
            Error::Skipped(skipped) => Self::Skipped(source.to_owned(), skipped),
            error => Self::Unreadable(source.to_owned(), error),
        }
    }

    /// Whether the command should exit with a failure because of it.
    pub fn is_failure(&self) -> bool {
        match self {
            Self::Notice(_) | Self::Twice { .. } | Self::Skipped(..) => false,
            Self::Unreadable(_, Error::PassedOver(_)) => false,
            Self::Empty(_) | Self::Unreadable(..) => true,
        }
    }
}

impl fmt::Display for ReplayMessage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Notice(notice) => out.write_str(&tracer_output::notice(notice)),
            Self::Twice { first, second } => {
                write!(out, "A trace in {second} is also in {first}, and is read from there.")
            }
            Self::Skipped(source, skipped) if skipped.may_hide_packets() => {
                write!(out, "warning: in {source}, {skipped}")
            }
            Self::Skipped(source, skipped) => write!(out, "In {source}, {skipped}."),
            Self::Empty(source) => write!(out, "error: cannot read {source}: it is empty"),
            Self::Unreadable(source, Error::PassedOver(error)) => {
                write!(out, "warning: cannot read {source}: {error}. The rest is read")
            }
            Self::Unreadable(source, error) => write!(out, "error: cannot read {source}: {error}"),
        }
    }
}

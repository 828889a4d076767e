//! Exit statuses.

use std::{io, process::ExitCode};

use tracer_model::filter::UsageError;
use tracer_terminal::console;

/// How a run ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Finished = 0,
    Failed = 1,
    Usage = 2,
    Finding = 3,
    /// `why` cannot tell.
    Unknown = 4,
}

/// Tells the user of an error, and gives the exit status.
pub fn conclude(outcome: anyhow::Result<Exit>) -> ExitCode {
    let exit = outcome.unwrap_or_else(|error| {
        if error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
        {
            return Exit::Finished;
        }
        for line in format!("error: {error:#}").lines() {
            console::tell(line);
        }
        if error.is::<UsageError>() { Exit::Usage } else { Exit::Failed }
    });
    ExitCode::from(exit as u8)
}

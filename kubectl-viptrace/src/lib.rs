//! `kubectl viptrace`: runs viptrace in a short-lived pod on each node, and shows one merged trace.
//!
//! `plan` turns the arguments into nodes and addresses, `pod` runs the tracer on one node, `show` merges
//! what the nodes send, and `session` takes them through that in order. Only this side talks to the API
//! server, so the pods hold no token.
#![doc(hidden)]

mod access;
mod args;
mod binary;
mod missing;
mod names;
mod plan;
mod pod;
mod screen;
mod session;
mod show;
mod stop;

use std::process::ExitCode;

pub use args::Args;
use clap::Parser;

pub fn main() -> ExitCode {
    let args = Args::parse();
    viptrace::cli::conclude(tokio::runtime::Runtime::new().map_err(Into::into).and_then(
        |runtime| {
            let outcome = runtime.block_on(session::run(args));
            // Output that nobody reads must not hold up the exit.
            runtime.shutdown_background();
            outcome
        },
    ))
}

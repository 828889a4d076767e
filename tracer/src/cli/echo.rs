//! A node's part of `kubectl viptrace check --call`: echo requests from the node, and their results as JSON.

use std::{io, net::IpAddr};

use tracer_collect::call::{Caller, PlannedCall};
use tracer_model::{net::Endpoint, record::CallPurpose};

use super::exit::Exit;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// Like `why`, it sends nothing without this
    #[arg(long, required = true)]
    call: bool,
    #[arg(long, value_name = "ADDRESS")]
    small: Vec<IpAddr>,
    #[arg(long, value_name = "ADDRESS")]
    full_size: Vec<IpAddr>,
}

pub(super) fn run(args: &Args) -> anyhow::Result<Exit> {
    let small = args.small.iter().map(|it| (*it, false));
    let calls =
        small.chain(args.full_size.iter().map(|it| (*it, true))).map(|(address, is_full_size)| {
            PlannedCall { to: Endpoint::echo(address), purpose: CallPurpose::Target, is_full_size }
        });
    serde_json::to_writer(io::stdout(), &Caller::node().call(&Vec::from_iter(calls))?)?;
    Ok(Exit::Finished)
}

//! Counts conntrack entries, where the kernel lists them in `/proc`.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    net::IpAddr,
};

use tracer_model::net::Tuple;

/// How many entries have this reply tuple but for its destination port, which is the port that SNAT
/// chooses.
pub(super) fn ports_taken(reply: Tuple) -> Option<u32> {
    let table = BufReader::new(File::open("/proc/thread-self/net/nf_conntrack").ok()?);
    Some(table.lines().map_while(Result::ok).filter(|line| shares(line, reply)).count() as u32)
}

fn shares(line: &str, reply: Tuple) -> bool {
    // Each key is there twice, the second time for the reply.
    let value = |key| line.split(' ').filter_map(|word| word.strip_prefix(key)).nth(1);
    let address = |key| value(key).and_then(|text| text.parse::<IpAddr>().ok());
    line.split_whitespace().nth(3).and_then(|number| number.parse().ok()) == Some(reply.proto.0)
        && value("sport=").and_then(|port| port.parse().ok()) == Some(reply.sport)
        && address("src=") == Some(reply.src)
        && address("dst=") == Some(reply.dst)
}

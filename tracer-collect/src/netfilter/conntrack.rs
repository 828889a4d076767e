//! Reads conntrack entries, where the kernel lists them in `/proc`.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    net::IpAddr,
};

use tracer_model::net::Tuple;

/// The destination ports of the entries that have this reply tuple but for that port, which is the one
/// that SNAT chooses.
pub(super) fn ports_taken(reply: Tuple) -> Option<Vec<u16>> {
    let table = BufReader::new(File::open("/proc/thread-self/net/nf_conntrack").ok()?);
    Some(table.lines().map_while(Result::ok).filter_map(|line| port_taken(&line, reply)).collect())
}

fn port_taken(line: &str, reply: Tuple) -> Option<u16> {
    // Each key is there twice, the second time for the reply.
    let value = |key| line.split(' ').filter_map(|word| word.strip_prefix(key)).nth(1);
    let address = |key| value(key).and_then(|text| text.parse::<IpAddr>().ok());
    let is_alike = line.split_whitespace().nth(3).and_then(|number| number.parse().ok())
        == Some(reply.proto.0)
        && value("sport=").and_then(|port| port.parse().ok()) == Some(reply.sport)
        && address("src=") == Some(reply.src)
        && address("dst=") == Some(reply.dst);
    if is_alike { value("dport=")?.parse().ok() } else { None }
}

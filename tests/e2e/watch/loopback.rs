//! A watch passes over the calls that the node's programs make to each other on the loopback.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use anyhow::{Result, ensure};
use serde_json::json;
use viptrace_tests::lab::{Family, Lab, Role};
use viptrace_tests::proxy::Proxy;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::Server;

use crate::{Test, case, lab};

pub(super) fn tests() -> Vec<Test> {
    vec![
        case!(calls_are_passed_over, Family::V4),
        case!(calls_are_passed_over, Family::V6),
        case!(a_call_to_the_nodes_own_address_is_followed, Family::V4),
        case!(a_call_to_the_nodes_own_address_is_followed, Family::V6),
        case!(a_call_that_is_redirected_to_the_loopback_is_followed),
    ]
}

/// As a runtime's streaming server ends an `exec`: it answers, and closes with its client's last frames unread.
fn stream_and_close(mut stream: TcpStream) -> io::Result<()> {
    let mut request = [0; 100];
    stream.read_exact(&mut request)?;
    stream.write_all(&request)?;
    stream.peek(&mut [0]).map(drop)
}

fn end_a_stream(lab: &Lab, at: &str) -> Result<()> {
    let _server = Server::tcp(lab.node(), at, stream_and_close)?;
    let mut connection = lab.from(Role::Node).connect(at)?;
    connection.exchange(100)?;
    ensure!(connection.exchange(16).is_err(), "the server did not reset the connection");
    Ok(())
}

fn calls_are_passed_over(family: Family) -> Result<()> {
    let lab = Lab::build(family, Proxy::IptablesNft, Lab::routed)?;
    let (node, loopback) = (lab.from(Role::Node), family.pick("127.0.0.53", "[::1]"));
    let watch = Tracer::start(&lab, "watch")?;
    end_a_stream(&lab, &format!("{loopback}:10010"))?;
    ensure!(node.fetch(&format!("{loopback}:10011")).is_err());
    ensure!(node.resolve(&format!("{loopback}:53"), 1).is_err());
    let trace = watch.stop()?;
    trace.has_no_alarm()?;
    trace.has(json!({"type": "summary", "flows": 0})).map(drop)
}

/// Its packets cross `lo` too.
fn a_call_to_the_nodes_own_address_is_followed(family: Family) -> Result<()> {
    let lab = Lab::build(family, Proxy::IptablesNft, Lab::routed)?;
    let watch = Tracer::start(&lab, "watch")?;
    end_a_stream(&lab, "{node}:10010")?;
    watch.stop()?.has(json!({"type": "finding", "code": "connection-reset"})).map(drop)
}

fn a_call_that_is_redirected_to_the_loopback_is_followed() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.iptables("nat", "-I OUTPUT -d {vacant} -p tcp -j REDIRECT --to-ports 10011")?;
    let watch = Tracer::start(&lab, "watch")?;
    ensure!(lab.from(Role::Node).fetch("{vacant}:80").is_err());
    watch.stop()?.has(json!({"type": "finding", "code": "port-closed"})).map(drop)
}

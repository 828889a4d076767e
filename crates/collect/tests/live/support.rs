//! A private network namespace, and the tools to fill it.

use std::{
    io::Write,
    net::{SocketAddr, UdpSocket},
    process::{Command, Stdio},
};

use tracer_collect::LiveRuleset;
use tracer_model::rule::{Backend, RulePath};
use tracer_netfilter::{CtState, PacketInfo};

pub(crate) const IPTABLES: [(&str, Backend); 2] =
    [("iptables-nft", Backend::IptablesNft), ("iptables-legacy", Backend::IptablesLegacy)];

/// Moves this thread, and the programs that it starts, to a new network namespace.
pub(crate) fn isolate() {
    // SAFETY: unshare takes no pointer, and CLONE_NEWNET affects only this thread.
    let result = unsafe { libc::unshare(libc::CLONE_NEWNET) };
    assert_eq!(result, 0, "cannot make a network namespace: {}", std::io::Error::last_os_error());
    run("ip link set lo up");
}

pub(crate) fn feed(command: &str, input: &str) -> String {
    let mut words = command.split_whitespace();
    let mut child = Command::new(words.next().unwrap())
        .args(words)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap_or_else(|error| panic!("cannot run {command}: {error}"));
    let written = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    written.unwrap();
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) fn run(command: &str) -> String {
    feed(command, "")
}

pub(crate) fn restore(tool: &str, rules: &str) {
    feed(&format!("{tool}-restore --noflush --wait"), rules);
}

pub(crate) fn nft(rules: &str) {
    feed("nft -f -", rules);
}

/// The handle of the one rule whose line in nft's listing contains `text`.
pub(crate) fn handle(text: &str) -> u64 {
    let listing = run("nft --handle list ruleset");
    let lines: Vec<_> = listing.lines().filter(|line| line.contains(text)).collect();
    assert_eq!(lines.len(), 1, "{text} in {listing}");
    lines[0].rsplit(' ').next().unwrap().parse().unwrap()
}

pub(crate) fn at(address: &str) -> SocketAddr {
    address.parse().unwrap()
}

/// The first packet of a TCP connection.
pub(crate) fn syn(src: &str, dst: &str) -> PacketInfo {
    let packet = PacketInfo::new(6, at(src), at(dst));
    PacketInfo { tcp_flags: Some(2), mark: Some(0), ct_state: Some(CtState::New), ..packet }
}

/// The same, with what NAT made of it.
pub(crate) fn translated(src: &str, dst: &str, new_src: &str, new_dst: &str) -> PacketInfo {
    let (ct_original, ct_reply) = (Some((at(src), at(dst))), Some((at(new_dst), at(new_src))));
    PacketInfo { ct_original, ct_reply, ..syn(src, dst) }
}

/// Sends one datagram over this namespace's loopback, and describes it.
pub(crate) fn send(dst: &str) -> PacketInfo {
    let socket = UdpSocket::bind((at(dst).ip(), 0)).unwrap();
    // A rule that drops it on the way out makes this fail.
    let _ = socket.send_to(b"x", dst);
    let packet = PacketInfo::new(17, socket.local_addr().unwrap(), at(dst));
    PacketInfo { from_node: true, src_local: true, dst_local: true, mark: Some(0), ..packet }
}

/// The chains from the base chain to the deciding rule.
pub(crate) fn chains(rule_path: &RulePath) -> Vec<&str> {
    rule_path.jumps.iter().chain([&rule_path.rule]).map(|rule| rule.chain.as_str()).collect()
}

/// Runs `check` on the same services in each backend.
pub(crate) fn with_services(check: impl Fn(LiveRuleset, Backend)) {
    for (tool, backend) in IPTABLES {
        isolate();
        restore(tool, include_str!("data/proxy.rules"));
        check(LiveRuleset::read().unwrap(), backend);
    }
    isolate();
    nft(include_str!("data/proxy.nft"));
    check(LiveRuleset::read().unwrap(), Backend::Nftables);
}

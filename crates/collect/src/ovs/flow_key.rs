//! Formats a packet as a datapath flow key, in the syntax that `ofproto/trace` takes.
//!
//! The daemon is given a key and never the packet itself, since tracing a packet has side effects.

use std::fmt::Write;

use tracer_common::OvsKeySection;
use tracer_model::{
    net::{Endpoint, IfIndex, Proto, Tuple},
    packet::{Fragment, Headers, Ip, Transport, TunnelHeader, TunnelKind},
    record::{CtEntry, Observation},
};

use crate::{event::without_client_port, netlink::field};

/// `OVS_CS_F_TRACKED` and `OVS_CS_F_INVALID`, two bits of `ct_state`.
const TRACKED: u16 = 0x20;
const INVALID: u16 = 0x10;

/// A packet at the start of one lookup in the datapath's flow table: its first, or a recirculation.
#[derive(Clone)]
pub(super) struct FlowLookup {
    pub observation: Observation,
    pub section: OvsKeySection,
    /// Its conntrack entry, with or without NAT.
    pub entry: Option<CtEntry>,
    /// The `tunnel(...)` part of the key, for the first lookup after decapsulation.
    pub tunnel: Option<String>,
}

/// The arguments of one `ofproto/trace`.
pub(super) struct TraceQuery {
    pub verdict_key: VerdictKey,
    /// The name of the interface that the packet came in by, from which `in_port` is looked up.
    pub port: String,
    /// The flow key, without `in_port`.
    pub key: String,
}

/// The key under which verdicts are cached. It leaves out the client's port, so that repeated
/// connections share one `ofproto/trace`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct VerdictKey {
    link: Option<IfIndex>,
    tuple: Tuple,
    recirculation: u32,
    ct: (u16, u32, [u8; 16]),
    tunnel: Option<String>,
    pub destination: Endpoint,
}

impl FlowLookup {
    pub(super) fn verdict_key(&self) -> VerdictKey {
        let (tuple, section) =
            (without_client_port(self.observation.headers.wire()), &self.section);
        VerdictKey {
            link: self.observation.context.link,
            tuple,
            recirculation: section.recirculation,
            ct: (section.ct_state, section.ct_mark, section.ct_label),
            tunnel: self.tunnel.clone(),
            destination: tuple.destination(),
        }
    }

    /// The flow key without `in_port`. `None` if the captured headers do not give all of its
    /// fields.
    pub(super) fn key(&self) -> Option<String> {
        let Observation { context, bytes, .. } = &self.observation;
        let OvsKeySection { recirculation, hash, ct_state, ct_zone, ct_mark, ct_label, .. } =
            self.section;
        let mark = context.mark;
        let mut key =
            format!("recirc_id({recirculation:#x}),dp_hash({hash:#x}),skb_mark({mark:#x})");
        if let Some(tunnel) = &self.tunnel {
            write!(key, ",{tunnel}").ok()?;
        }
        if ct_state & TRACKED != 0 {
            let label = u128::from_ne_bytes(ct_label);
            write!(key, ",ct_state({ct_state:#x}),ct_zone({ct_zone:#x}),ct_mark({ct_mark:#x}),ct_label({label:#x})").ok()?;
            if let Some(CtEntry { original, .. }) =
                self.entry.filter(|it| ct_state & INVALID == 0 && it.original.proto.has_ports())
            {
                let Tuple { proto: Proto(proto), src, sport, dst, dport } = original;
                let family = if src.is_ipv6() { 6 } else { 4 };
                key += &format!(",ct_tuple{family}(src={src},dst={dst},proto={proto},");
                key += &format!("tp_src={sport},tp_dst={dport})");
            }
        }
        let macs = context.macs?;
        // The datapath matches an encapsulated packet by its outer headers.
        let outermost = Headers::parse(bytes, None, 0)?;
        let rest = network_and_transport(&outermost, bytes)?;
        Some(format!("{key},eth(src={},dst={}),{rest}", macs.src, macs.dst))
    }
}

fn network_and_transport(headers: &Headers, bytes: &[u8]) -> Option<String> {
    let (Tuple { proto, src, sport, dst, dport }, ttl) = (headers.tuple, headers.ttl);
    let fragment = match headers.fragment {
        Fragment::Whole => "no",
        Fragment::First => "first",
        Fragment::Later(_) => return None,
    };
    let first = u32::from_be_bytes(field(bytes, 0)?);
    let (addresses, number) = (format!("src={src},dst={dst}"), proto.0);
    let network = match src.is_ipv6() {
        false => format!(
            "eth_type(0x0800),ipv4({addresses},proto={number},tos={},ttl={ttl},frag={fragment})",
            first >> 16 & 0xff
        ),
        true => {
            let (label, class) = (first & 0xf_ffff, first >> 20 & 0xff);
            format!(
                "eth_type(0x86dd),ipv6({addresses},label={label},proto={number},tclass={class},hlimit={ttl},frag={fragment})"
            )
        }
    };
    let transport = match (proto, headers.transport) {
        (_, Transport::Tcp { flags, .. }) => {
            format!(",tcp(src={sport},dst={dport}),tcp_flags({:#x})", flags.0)
        }
        (Proto::UDP | Proto::SCTP, _) => format!(",{proto}(src={sport},dst={dport})"),
        (Proto::ICMP | Proto::ICMP6, Transport::Echo { .. } | Transport::Error(_)) => {
            let [kind, code] = field(bytes, Ip::parse(bytes)?.header_length)?;
            format!(",{proto}(type={kind},code={code})")
        }
        (Proto::ICMP | Proto::ICMP6 | Proto::TCP, _) => return None,
        _ => String::new(),
    };
    Some(network + &transport)
}

/// The `tunnel(...)` attribute that the inner packet will have once this packet is decapsulated.
pub(super) fn tunnel_key(observation: &Observation) -> Option<String> {
    let (outer, bytes) = (observation.headers.tunnel?.outer, &observation.bytes);
    let ip = Ip::parse(bytes)?;
    let headers = bytes.get(ip.header_length..observation.context.inner_at?.into())?;
    let header = TunnelHeader::parse(outer.proto, headers)?;
    let (id, options) = match header.kind {
        TunnelKind::Geneve { vni } => (Some(vni), geneve_options(&headers[header.extras])?),
        TunnelKind::Gre { key } => (key, String::new()),
        other => (other.vni(), String::new()),
    };
    let family = if outer.src.is_ipv6() { "ipv6_" } else { "" };
    let addresses = format!("{family}src={},{family}dst={},ttl={}", outer.src, outer.dst, ip.ttl);
    Some(match id {
        Some(id) => format!("tunnel(tun_id={id:#x},{addresses}{options},flags(key))"),
        None => format!("tunnel({addresses})"),
    })
}

fn geneve_options(mut bytes: &[u8]) -> Option<String> {
    let mut options = String::new();
    while let Some(([class @ .., kind, length], rest)) = bytes.split_first_chunk::<4>() {
        let (data, rest) = rest.split_at_checked(usize::from(length & 0x1f) * 4)?;
        let class = u16::from_be_bytes(*class);
        write!(options, "{{class={class:#x},type={kind:#x},len={}", data.len()).ok()?;
        options.push_str(if data.is_empty() { "" } else { ",0x" });
        data.iter().try_for_each(|byte| write!(options, "{byte:02x}")).ok()?;
        options.push('}');
        bytes = rest;
    }
    Some(if options.is_empty() { options } else { format!(",geneve({options})") })
}

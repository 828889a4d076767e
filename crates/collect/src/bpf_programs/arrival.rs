//! Reconstructs the ingress observation of a packet that matched the filter only after a BPF
//! program rewrote it.
//!
//! At ingress the probes only noted its interface and its tuple. That tuple is written back into
//! the bytes from its next observation.

use std::net::IpAddr;

use tracer_model::{
    net::{IfIndex, Tuple},
    record::{Context, Observation, Point},
};

/// `None` unless the tuple is in the packet's first IP header and the transport header right after
/// it.
pub(super) fn restore_ingress(
    later: &Observation,
    link: IfIndex,
    tuple: Tuple,
) -> Option<Observation> {
    let mut bytes = later.bytes.to_vec();
    let (addresses_at, addresses, ports_at) = match (tuple.src, tuple.dst) {
        (IpAddr::V4(src), IpAddr::V4(dst)) => {
            (12, [src.octets(), dst.octets()].concat(), usize::from(bytes.first()? & 0xf) * 4)
        }
        (IpAddr::V6(src), IpAddr::V6(dst)) => (8, [src.octets(), dst.octets()].concat(), 40),
        _ => return None,
    };
    bytes.get_mut(addresses_at..addresses_at + addresses.len())?.copy_from_slice(&addresses);
    if tuple.proto.has_ports() {
        let ports = [tuple.sport, tuple.dport].map(u16::to_be_bytes);
        bytes.get_mut(ports_at..ports_at + 4)?.copy_from_slice(ports.as_flattened());
    }
    let Context { time, skb, gso_size, length_kib, .. } = later.context;
    let context = Context {
        link: Some(link),
        in_link: Some(link),
        gso_size,
        length_kib,
        ..Context::bare(time, Point::Ingress, skb)
    };
    let earlier = Observation::new(context, bytes.into())?;
    Some(earlier).filter(|it| {
        it.headers.tuple == tuple && it.headers.fingerprint() == later.headers.fingerprint()
    })
}

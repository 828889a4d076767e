//! Reads a packet's headers. Any bytes give a result or `None`, never a panic.

mod dns;
mod dns_parts;
mod field;
mod headers;
mod icmp;
mod ip;
mod neighbour;
#[cfg(test)]
mod tests;
mod transport;
mod tunnel;

pub use dns::{Dns, Rcode, RecordType};
pub use dns_parts::{DnsContent, DnsPart, dns_labels, dns_parts};
pub use headers::{Fingerprint, Headers};
pub use icmp::{IcmpError, IcmpMeaning};
pub use ip::{Fragment, Ip};
pub use neighbour::{NeighbourMessage, NeighbourOperation};
pub use tracer_common::{MessageClass, MessageStart};
pub use transport::{TcpFlags, Transport};
pub use tunnel::{Tunnel, TunnelHeader, TunnelKind};

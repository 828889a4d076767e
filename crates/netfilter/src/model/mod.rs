//! One form for the rules of every backend.

mod expr;
mod field;
mod ipset;
mod set;
mod statement;
mod table;
mod word;

pub(crate) use expr::*;
pub(crate) use field::*;
pub use ipset::*;
pub use set::*;
pub(crate) use statement::*;
pub use table::*;
pub(crate) use word::*;

/// IP protocol numbers.
pub(crate) mod proto {
    pub(crate) const ICMP: u8 = 1;
    pub(crate) const TCP: u8 = 6;
    pub(crate) const UDP: u8 = 17;
    pub(crate) const DCCP: u8 = 33;
    pub(crate) const ICMPV6: u8 = 58;
    pub(crate) const SCTP: u8 = 132;
    pub(crate) const UDPLITE: u8 = 136;

    /// Whether the protocol's header starts with two ports.
    pub(crate) fn has_ports(proto: u8) -> bool {
        matches!(proto, TCP | UDP | DCCP | SCTP | UDPLITE)
    }
}

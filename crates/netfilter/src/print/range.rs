//! Ranges of addresses and ports, which iptables and nft write alike.

use std::{fmt::Display, net::IpAddr};

use crate::model::Nat;

/// One value, or both ends of a range.
pub(crate) fn span<T: Display + PartialEq>(low: T, high: T, between: char) -> String {
    if low == high { low.to_string() } else { format!("{low}{between}{high}") }
}

/// `ADDRESS[-ADDRESS][:PORT[-PORT]]`
pub(super) fn nat_range(nat: &Nat) -> String {
    let address = |address: IpAddr| match address {
        IpAddr::V6(_) if nat.ports.is_some() => format!("[{address}]"),
        _ => address.to_string(),
    };
    let addresses = nat.addresses.map(|(low, high)| span(address(low), address(high), '-'));
    let ports = nat.ports.map(|(low, high)| format!(":{}", span(low, high, '-')));
    addresses.unwrap_or_default() + &ports.unwrap_or_default()
}

//! The flow table's key.

use std::net::IpAddr;

use tracer_model::net::Tuple;

/// A tuple, the same for both directions. It is in whole words, which are far quicker to compare and to hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TupleKey {
    addresses: [[u64; 2]; 2],
    /// The two ends' ports and IP families, and the protocol.
    rest: u64,
}

impl TupleKey {
    /// Also returns whether the key has the tuple's ends swapped.
    pub(super) fn of(tuple: &Tuple) -> (Self, bool) {
        let (source, destination) = (end(&tuple.src, tuple.sport), end(&tuple.dst, tuple.dport));
        let is_reversed = source > destination;
        let (low, high) = if is_reversed { (destination, source) } else { (source, destination) };
        let rest = u64::from(tuple.proto.0) << 48 | low.1 << 24 | high.1;
        (Self { addresses: [low.0, high.0], rest }, is_reversed)
    }
}

/// An address, and then its port and IP family in 17 bits.
fn end(address: &IpAddr, port: u16) -> ([u64; 2], u64) {
    let bits = match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    };
    ([(bits >> 64) as u64, bits as u64], u64::from(address.is_ipv6()) << 16 | u64::from(port))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};
    use tracer_model::net::Proto;

    use super::*;

    fn tuples() -> impl Strategy<Value = Tuple> {
        let address = || {
            select(&["0.0.0.1", "::1", "1::1", "::ffff:0.0.0.1"]).prop_map(|it| it.parse().unwrap())
        };
        let port = || select(&[0, u16::MAX]);
        (select(&[Proto::TCP, Proto::UDP]), address(), port(), address(), port())
            .prop_map(|(proto, src, sport, dst, dport)| Tuple { proto, src, sport, dst, dport })
    }

    proptest! {
        #[test]
        fn only_the_two_directions_of_a_flow_share_a_key(all in prop::collection::vec(tuples(), 16)) {
            for (one, other) in all.iter().flat_map(|one| all.iter().map(move |other| (one, other))) {
                let is_same_flow = one == other || *one == other.reversed();
                prop_assert_eq!(TupleKey::of(one).0 == TupleKey::of(other).0, is_same_flow);
                prop_assert_eq!(TupleKey::of(one) == TupleKey::of(other), one == other);
            }
        }
    }
}

//! The lab's address plan, in both families.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

/// Each name, and what it stands for in IPv4 and in IPv6.
const PLAN: &[(&str, &str, &str)] = &[
    // The network between the machines.
    ("router", "192.168.77.1", "fd77::1"),
    ("node", "192.168.77.21", "fd77::21"),
    ("node_alias", "192.168.77.121", "fd77::121"),
    ("peer", "192.168.77.42", "fd77::42"),
    ("peer_alias", "192.168.77.142", "fd77::142"),
    ("outsider", "192.168.77.200", "fd77::200"),
    ("vacant", "192.168.77.66", "fd77::66"),
    ("visitor", "198.18.4.4", "fd18::44"),
    // Pods of the traced node.
    ("cluster", "100.72.0.0/16", "fd72::/48"),
    ("node_pods", "100.72.5.0/24", "fd72:0:0:5::/64"),
    ("node_vtep", "100.72.5.0", "fd72:0:0:5::ffff"),
    ("node_bridge", "100.72.5.1", "fd72:0:0:5::1"),
    ("client", "100.72.5.34", "fd72:0:0:5::34"),
    ("api", "100.72.5.57", "fd72:0:0:5::57"),
    ("spare", "100.72.5.68", "fd72:0:0:5::68"),
    ("departed", "100.72.5.91", "fd72:0:0:5::91"),
    // Pods of the other node.
    ("peer_pods", "100.72.9.0/24", "fd72:0:0:9::/64"),
    ("peer_vtep", "100.72.9.0", "fd72:0:0:9::ffff"),
    ("peer_bridge", "100.72.9.1", "fd72:0:0:9::1"),
    ("far", "100.72.9.73", "fd72:0:0:9::73"),
    // A container that the runtime's own bridge numbered, in place of the CNI.
    ("stray", "10.88.0.14", "fd88::14"),
    // Services.
    ("shop", "172.28.9.9", "fd28::99"),
    ("resolver", "172.28.0.53", "fd28::53"),
    // What else differs between the families.
    ("link_gateway", "169.254.1.1", "fe80::1"),
    ("subnet", "24", "64"),
    ("default", "0.0.0.0/0", "::/0"),
    ("any", "0.0.0.0", "::"),
    ("ip", "ip", "ip6"),
    ("ipv", "ipv4", "ipv6"),
    // OpenFlow's names.
    ("of_ip", "ip", "ipv6"),
    ("of_tcp", "tcp", "tcp6"),
    ("of_dst", "nw_dst", "ipv6_dst"),
    ("of_tunnel", "tun", "tun_ipv6"),
];

impl Family {
    /// Replaces each `{name}` of the plan. Before a port, an IPv6 address gains its brackets.
    pub fn expand(self, text: &str) -> String {
        let mut pieces = text.split('{');
        let mut expanded = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            match piece.split_once('}').and_then(|(name, rest)| Some((self.value(name)?, rest))) {
                Some((value, rest)) if value.contains(':') && rest.starts_with(':') => {
                    expanded.extend(["[", value, "]", rest]);
                }
                Some((value, rest)) => expanded.extend([value, rest]),
                None => expanded.extend(["{", piece]),
            }
        }
        expanded
    }

    pub fn address(self, text: &str) -> Result<IpAddr> {
        self.expand(text).parse().with_context(|| format!("{text} is not an address"))
    }

    pub fn socket_address(self, text: &str) -> Result<SocketAddr> {
        self.expand(text).parse().with_context(|| format!("{text} is not an address and port"))
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }

    fn value(self, name: &str) -> Option<&'static str> {
        PLAN.iter().find(|entry| entry.0 == name).map(|entry| self.pick(entry.1, entry.2))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_expand_and_other_braces_stay() {
        let text = "{ {ip} daddr {api} dnat to {api}:80 } {unknown}";
        let v4 = "{ ip daddr 100.72.5.57 dnat to 100.72.5.57:80 } {unknown}";
        let v6 = "{ ip6 daddr fd72:0:0:5::57 dnat to [fd72:0:0:5::57]:80 } {unknown}";
        assert_eq!([Family::V4.expand(text), Family::V6.expand(text)], [v4, v6]);
    }
}

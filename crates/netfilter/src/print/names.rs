//! The words for protocol numbers and flags.

pub(crate) type NameTable = &'static [(u32, &'static str)];

/// Starts the text of a reject statement whose ICMP version only the rest of its rule gives.
pub(crate) const REJECT_WITH_CODE: &str = "reject with code ";

/// The name of a number, or else the number.
pub(crate) fn name(table: &[(u32, &str)], number: u32) -> String {
    let found = table.iter().find(|(key, _)| *key == number);
    found.map_or_else(|| number.to_string(), |(_, name)| (*name).to_owned())
}

pub(super) fn protocol(proto: u8) -> String {
    name(PROTOCOLS, proto.into())
}

/// The names of the bits that are set, with commas between.
pub(crate) fn flags(table: &[(u32, &str)], bits: u32) -> String {
    let set = table.iter().filter(|(bit, _)| bits & bit != 0);
    set.map(|(_, name)| *name).collect::<Vec<_>>().join(",")
}

#[rustfmt::skip]
mod tables {
    use crate::print::names::NameTable;

    pub(crate) const PROTOCOLS: NameTable = &[
        (1, "icmp"), (2, "igmp"), (4, "ipencap"), (6, "tcp"), (17, "udp"), (33, "dccp"),
        (41, "ipv6"), (47, "gre"), (50, "esp"), (51, "ah"), (58, "ipv6-icmp"), (89, "ospf"),
        (112, "vrrp"), (132, "sctp"), (136, "udplite"),
    ];
    pub(crate) const ETHER_TYPES: NameTable = &[(0x800, "ip"), (0x806, "arp"), (0x8100, "8021q"), (0x86dd, "ip6")];
    pub(crate) const NFPROTOS: NameTable = &[(2, "ipv4"), (10, "ipv6")];
    pub(crate) const PACKET_TYPES: NameTable = &[(0, "host"), (1, "broadcast"), (2, "multicast"), (3, "other")];
    pub(crate) const TCP_FLAGS: NameTable = &[
        (1, "fin"), (2, "syn"), (4, "rst"), (8, "psh"), (16, "ack"), (32, "urg"), (64, "ecn"), (128, "cwr"),
    ];
    pub(crate) const CT_STATES: NameTable = &[(1, "invalid"), (2, "established"), (4, "related"), (8, "new"), (64, "untracked")];
    pub(crate) const CT_STATUSES: NameTable = &[
        (1, "expected"), (2, "seen-reply"), (4, "assured"), (8, "confirmed"), (16, "snat"), (32, "dnat"),
        (512, "dying"),
    ];
    pub(crate) const DIRECTIONS: NameTable = &[(0, "original"), (1, "reply")];
    pub(crate) const PRESENCE: NameTable = &[(0, "missing"), (1, "exists")];
    pub(crate) const ADDRESS_TYPES: NameTable = &[
        (0, "unspec"), (1, "unicast"), (2, "local"), (3, "broadcast"), (4, "anycast"), (5, "multicast"),
        (6, "blackhole"), (7, "unreachable"), (8, "prohibit"),
    ];
    pub(crate) const ICMP_TYPES: NameTable = &[
        (0, "echo-reply"), (3, "destination-unreachable"), (4, "source-quench"), (5, "redirect"),
        (8, "echo-request"), (9, "router-advertisement"), (10, "router-solicitation"), (11, "time-exceeded"),
        (12, "parameter-problem"), (13, "timestamp-request"), (14, "timestamp-reply"),
    ];
    pub(crate) const ICMPV6_TYPES: NameTable = &[
        (1, "destination-unreachable"), (2, "packet-too-big"), (3, "time-exceeded"), (4, "parameter-problem"),
        (128, "echo-request"), (129, "echo-reply"), (130, "mld-listener-query"), (131, "mld-listener-report"),
        (132, "mld-listener-done"), (133, "nd-router-solicit"), (134, "nd-router-advert"),
        (135, "nd-neighbor-solicit"), (136, "nd-neighbor-advert"), (137, "nd-redirect"),
        (143, "mld2-listener-report"),
    ];
    pub(crate) const ICMP_CODES: NameTable = &[
        (0, "net-unreachable"), (1, "host-unreachable"), (2, "prot-unreachable"), (3, "port-unreachable"),
        (4, "frag-needed"), (9, "net-prohibited"), (10, "host-prohibited"), (13, "admin-prohibited"),
    ];
    pub(crate) const ICMPV6_CODES: NameTable = &[
        (0, "no-route"), (1, "admin-prohibited"), (3, "addr-unreachable"), (4, "port-unreachable"),
        (5, "policy-fail"), (6, "reject-route"),
    ];
    pub(crate) const ICMPX_CODES: NameTable = &[
        (0, "no-route"), (1, "port-unreachable"), (2, "host-unreachable"), (3, "admin-prohibited"),
    ];
    pub(crate) const META_KEYS: NameTable = &[
        (0, "meta length"), (1, "meta protocol"), (2, "meta priority"), (3, "meta mark"), (4, "iif"), (5, "oif"),
        (6, "iifname"), (7, "oifname"), (8, "meta iiftype"), (9, "meta oiftype"), (10, "meta skuid"),
        (11, "meta skgid"), (12, "meta nftrace"), (13, "meta rtclassid"), (14, "meta secmark"),
        (15, "meta nfproto"), (16, "meta l4proto"), (17, "meta ibrname"), (18, "meta obrname"),
        (19, "meta pkttype"), (20, "meta cpu"), (21, "iifgroup"), (22, "oifgroup"), (23, "meta cgroup"),
        (24, "meta random"), (25, "meta ipsec"), (26, "meta iifkind"), (27, "meta oifkind"), (30, "meta time"),
        (31, "meta day"), (32, "meta hour"),
    ];
    pub(crate) const CT_KEYS: NameTable = &[
        (0, "state"), (1, "direction"), (2, "status"), (3, "mark"), (4, "secmark"), (5, "expiration"),
        (6, "helper"), (7, "l3proto"), (8, "saddr"), (9, "daddr"), (10, "protocol"), (11, "proto-src"),
        (12, "proto-dst"), (13, "label"), (14, "packets"), (15, "bytes"), (16, "avgpkt"), (17, "zone"),
        (18, "event"), (19, "ip saddr"), (20, "ip daddr"), (21, "ip6 saddr"), (22, "ip6 daddr"), (23, "id"),
    ];
}
pub(crate) use tables::*;

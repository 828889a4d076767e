//! Numbers of Linux's user-space API. They are here because libc has them only when it is built for Linux.

// linux/netfilter.h
pub(crate) const NF_DROP: i32 = 0;
pub(crate) const NF_ACCEPT: i32 = 1;
pub(crate) const NF_QUEUE: i32 = 3;
pub(crate) const NF_VERDICT_MASK: i32 = 0xff;

// linux/netfilter_ipv4.h
pub(crate) const NF_IP_PRI_CONNTRACK: i32 = -200;
pub(crate) const NF_IP_PRI_NAT_DST: i32 = -100;
pub(crate) const NF_IP_PRI_NAT_SRC: i32 = 100;

// linux/netfilter/nf_tables.h
pub(crate) const NFT_JUMP: i32 = -3;
pub(crate) const NFT_GOTO: i32 = -4;
pub(crate) const NFT_RETURN: i32 = -5;
pub(crate) const NFT_REJECT_TCP_RST: i32 = 1;
pub(crate) const NFT_REJECT_ICMPX_UNREACH: i32 = 2;
pub(crate) const NFT_SET_ANONYMOUS: i32 = 0x1;
pub(crate) const NFT_SET_CONSTANT: i32 = 0x2;
pub(crate) const NFT_SET_INTERVAL: i32 = 0x4;
pub(crate) const NFT_SET_MAP: i32 = 0x8;
pub(crate) const NFT_SET_TIMEOUT: i32 = 0x10;
pub(crate) const NFT_SET_EVAL: i32 = 0x20;
pub(crate) const NFT_SET_ELEM_INTERVAL_END: i32 = 0x1;

// linux/rtnetlink.h
pub(crate) const RTN_UNICAST: u8 = 1;
pub(crate) const RTN_LOCAL: u8 = 2;
pub(crate) const RTN_BROADCAST: u8 = 3;
pub(crate) const RTN_MULTICAST: u8 = 5;

//! Reads a packet from the `sk_buff` pointer that a tracepoint or a kprobe gets.
//!
//! These programs have no packet access, so everything is read as kernel memory. They also fire in every namespace, so
//! [`ProbedSkb::locate`] has to tell the node's packets and its pods' from all others.

use tracer_common::{ConditionKind, EventHeader, ExpressionSlot};

use crate::{
    cache::cache,
    conntrack::Nfct,
    expression,
    filter::is_number_listed,
    follow::follow,
    kernel::{NetDevice, Pointer, hide_from_verifier, netns_inode},
    maps::{config, constant, is_watching},
    meta::PacketMeta,
    namespace::{self, pod_link, stacked_link},
    parse::{HeaderWords, PacketBytes, Parsed, UDP, is_ip, parse},
    payload::classify,
    ring::EventPriority,
};

const DST_NOREF: u64 = 1;
const ETHERNET_HEADER: u16 = 14;

/// The linear area of an skb. The stack has pulled every header that it acted on into it.
pub(crate) struct Skb {
    pub address: Pointer,
    network: Pointer,
    available: u32,
    pub in_pod: bool,
}

// SAFETY: `bpf_probe_read_kernel` copies all of the bytes, or fails.
unsafe impl PacketBytes for Skb {
    #[inline(always)]
    fn available(&self) -> u32 {
        self.available
    }

    #[inline(never)]
    fn matches_expression(&self, offset: u32) -> bool {
        // `skb->len` counts from `skb->data`, which the stack moves as it pulls and pushes headers.
        let data: u64 = self.address.read(constant!(LAYOUT.skb_data));
        let passed = data.wrapping_sub(self.network.0) as u32;
        let length = self.address.read::<u32>(constant!(LAYOUT.skb_len)).wrapping_add(passed);
        let (available, length) =
            (self.available.saturating_sub(offset), length.saturating_sub(offset));
        expression::run::<{ ExpressionSlot::IN_MEMORY }>(self.network.0, offset, available, length)
    }

    #[inline(always)]
    unsafe fn copy(&self, offset: u32, to: *mut u8, length: u32) -> bool {
        // SAFETY: the caller vouches for `to`.
        offset + length <= self.available && unsafe { self.network.at(offset).copy(to, length) }
    }
}

impl HeaderWords for Skb {
    #[inline(always)]
    fn word(&self, offset: usize) -> Option<u32> {
        self.read(offset as u32)
    }

    #[inline(always)]
    fn message(&self, at: u32, length: u32) -> u16 {
        classify(self, at, length)
    }
}

/// A packet at a tracepoint or a kprobe, with what has been found out about it so far.
pub(crate) struct ProbedSkb {
    pub skb: Skb,
    pub parsed: Parsed,
    pub meta: PacketMeta,
}

impl ProbedSkb {
    #[inline(always)]
    pub(crate) fn new(address: Pointer, dropping: bool) -> Self {
        let skb = Skb { address, network: Pointer::NULL, available: 0, in_pod: false };
        Self { skb, parsed: Parsed::default(), meta: PacketMeta::new(address.0, dropping) }
    }

    /// Reads the packet, and says whether it is in scope and followed. Only drops are in scope
    /// inside a pod.
    #[inline(always)]
    pub(crate) fn priority(&mut self) -> EventPriority {
        if self.read() && self.locate() { self.follow() } else { EventPriority::Unwanted }
    }

    /// False if it is no IP packet.
    #[inline(always)]
    pub(crate) fn read(&mut self) -> bool {
        self.is_ip()
            && self
                .read_at(self.skb.address.load::<u16>(constant!(LAYOUT.skb_network_header)).into())
    }

    /// The same for a packet that a driver has just handed over, whose `network_header` is not set yet.
    #[inline(always)]
    pub(crate) fn read_from_data(&mut self) -> bool {
        let data: u64 = self.skb.address.read(constant!(LAYOUT.skb_data));
        self.is_ip() && self.read_at(data.wrapping_sub(self.head().0) as u32)
    }

    #[inline(always)]
    fn read_at(&mut self, start: u32) -> bool {
        let tail: u32 = self.skb.address.load(constant!(LAYOUT.skb_tail));
        self.skb.network = self.head().at(start);
        self.skb.available = tail.saturating_sub(start);
        parse(&self.skb, &mut self.parsed)
    }

    #[inline(always)]
    fn is_ip(&self) -> bool {
        is_ip(self.skb.address.load(constant!(LAYOUT.skb_protocol)))
    }

    #[inline(always)]
    fn head(&self) -> Pointer {
        self.skb.address.load(constant!(LAYOUT.skb_head))
    }

    /// `gso_size`: the payload of each segment that it will be cut into, or 0.
    #[inline(never)]
    pub(crate) fn segment_size(&self) -> u16 {
        let shared_info = self.head().at(self.skb.address.read(constant!(LAYOUT.skb_end)));
        shared_info.read(constant!(LAYOUT.shared_gso_size))
    }

    #[inline(always)]
    pub(crate) fn follow(&mut self) -> EventPriority {
        expression::test(&self.skb, &self.parsed, &mut self.meta);
        hide_from_verifier(self);
        follow(&self.parsed, &mut self.meta)
    }

    /// Whether it is IPsec's or WireGuard's. A WireGuard message starts with a word that holds its type, 1 to 4.
    #[inline(always)]
    pub(crate) fn is_encrypted(&self) -> bool {
        const UDP_HEADER: u32 = 8;
        let is_udp = self.parsed.tuple.proto == u32::from(UDP);
        self.parsed.is_esp()
            || (is_udp && matches!(self.skb.read::<u32>(self.parsed.at + UDP_HEADER), Some(1..=4)))
    }

    /// Fills in the packet's interfaces and conntrack entry. False unless it is in the node's namespace, or is being
    /// dropped in one of its pods. The namespace is that of its device, or else of its route, or else of its socket.
    #[inline(never)]
    pub(crate) fn locate(&mut self) -> bool {
        let address = self.skb.address;
        let node = config().netns;
        let device = NetDevice(address.read(constant!(LAYOUT.skb_dev)));
        let mut netns = device.netns();
        let has_device = netns != 0;
        if !has_device {
            netns = self.route_device().netns();
        }
        if netns == 0 {
            let socket: Pointer = address.read(constant!(LAYOUT.skb_sk));
            netns = netns_inode(socket.read(constant!(LAYOUT.sock_net)));
        }
        if netns == node {
            self.meta.ifindex = if has_device { device.ifindex() } else { 0 };
            self.meta.in_ifindex = address.read(constant!(LAYOUT.skb_iif));
            self.meta.conntrack = Nfct::of(address);
            return true;
        }
        if !self.meta.dropping {
            return false;
        }
        let pod_device = if has_device { device } else { self.route_device() };
        self.skb.in_pod = true;
        self.meta.ifindex = pod_link(pod_device);
        if self.meta.ifindex == 0 && pod_device.peer().is_none() {
            let last = self.last_egress();
            let is_pods = is_number_listed(ConditionKind::PodLink, last);
            self.meta.ifindex = if is_pods { last } else { stacked_link(netns, 0) };
            // In watch mode the skb is not tracked unless its flow is sampled already, so the pod's devices are
            // searched.
            if self.meta.ifindex == 0 && is_watching() {
                let net = pod_device.0.read(constant!(LAYOUT.dev_net));
                self.meta.ifindex = pod_link(NetDevice(namespace::pod_device(net)));
            }
        }
        self.meta.ifindex != 0
    }

    /// The interface that this very packet left the node by. It is needed once a socket has cleared `skb->dev`.
    #[inline(always)]
    fn last_egress(&self) -> u32 {
        let tracked = cache().tracked(self.meta.skb);
        let same = tracked.skb.get() == self.meta.skb
            && tracked.fingerprint.get() == self.parsed.fingerprint;
        if same { tracked.out_ifindex.get() } else { 0 }
    }

    #[inline(always)]
    fn route_device(&self) -> NetDevice {
        route_device(self.skb.address)
    }

    /// Adds the skb's mark, length, route and MAC addresses.
    #[inline(never)]
    pub(crate) fn describe(&self, event: &mut EventHeader) {
        let address = self.skb.address;
        event.mark = address.read(constant!(LAYOUT.skb_mark));
        event.length_kib = (address.read::<u32>(constant!(LAYOUT.skb_len)) >> 10) as u16;
        if self.skb.in_pod {
            event.flags |= EventHeader::IN_POD;
        } else {
            event.route_ifindex = self.route_device().ifindex();
        }
        let network: u16 = address.read(constant!(LAYOUT.skb_network_header));
        let mac: u16 = address.read(constant!(LAYOUT.skb_mac_header));
        if network.wrapping_sub(mac) == ETHERNET_HEADER {
            let header = Pointer(self.skb.network.0 - u64::from(ETHERNET_HEADER));
            // SAFETY: the length is that of the field.
            unsafe { header.copy(event.macs.as_mut_ptr(), 12) };
            event.flags |= EventHeader::HAS_MACS;
        }
    }
}

/// The device of an skb's route, `skb_dst(skb)->dev`.
#[inline(always)]
pub(crate) fn route_device(skb: Pointer) -> NetDevice {
    let route: u64 = skb.read(constant!(LAYOUT.skb_dst));
    NetDevice(Pointer(route & !DST_NOREF).read(constant!(LAYOUT.dst_dev)))
}

//! Tells whether a network namespace is one of the node's pods, with no help from user space.

use tracer_common::{Address, Role};

use crate::{
    follow::holds_number,
    kernel::{Device, Pointer},
    maps::{constant, settings},
    parse::address_v6,
};

/// A pod's link to the node is among its newest devices. Only a sidecar adds any after it.
const MAX_DEVICES: usize = 6;
/// The place of `prev` in a `struct list_head`.
const PREVIOUS: u32 = 8;

/// The device in a namespace whose other end is one of the node's pod links, or null.
#[inline(never)]
pub(crate) fn pod_device(net: Pointer) -> Pointer {
    let head = net.at(constant!(CALL_LAYOUT.net_devices));
    let mut entry = head;
    for _ in 0..MAX_DEVICES {
        entry = entry.read(PREVIOUS);
        if entry == head {
            break;
        }
        let device = Device(Pointer(entry.0 - u64::from(constant!(CALL_LAYOUT.dev_list))));
        if let Some(peer) = device.peer()
            && peer.netns() == settings().netns
            && holds_number(Role::PodLink, peer.ifindex())
        {
            return device.0;
        }
    }
    Pointer::NULL
}

#[inline(always)]
pub(crate) fn first_address4(device: Pointer) -> Address {
    let [ipv4, addresses, local] = constant!(CALL_LAYOUT.dev_address4);
    Address::v4(device.read::<Pointer>(ipv4).read::<Pointer>(addresses).read(local))
}

/// The list has global addresses before link-local ones.
#[inline(always)]
pub(crate) fn first_address6(device: Pointer) -> Address {
    let ipv6: Pointer = device.read(constant!(CALL_LAYOUT.dev_ipv6));
    let head = ipv6.at(constant!(CALL_LAYOUT.ipv6_addresses));
    let first: Pointer = head.read(0);
    if first == head {
        return Address::default();
    }
    let entry = Pointer(first.0 - u64::from(constant!(CALL_LAYOUT.address6_list)));
    address_v6(&entry.read(constant!(CALL_LAYOUT.address6)))
}

//! Tells whether a network namespace is one of the node's pods, and which of the node's interfaces leads to it.
//!
//! Tracepoints fire in every namespace. The probes walk the namespace's list of devices for one whose peer is a pod's
//! interface on the node, so they need no list of namespaces from user space.

use tracer_common::{Address, ConditionKind, stacked_key};

use crate::{
    filter::is_number_listed,
    kernel::{NetDevice, Pointer},
    maps::{STACKED, config, constant},
    parse::address_v6,
};

/// A pod's interface to the node is among its newest devices. Only a sidecar adds any after it.
const MAX_DEVICES: usize = 6;
/// The offset of `prev` in a `struct list_head`.
const PREVIOUS: u32 = 8;

/// The device in a namespace that connects it to the node, or null if it is no pod.
#[inline(always)]
pub(crate) fn pod_device(net: Pointer) -> Pointer {
    Pointer(find_pod_device(net.0))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_pod_device(net: u64) -> u64 {
    let head = Pointer(net).at(constant!(CALL_LAYOUT.net_devices));
    let mut entry = head;
    for _ in 0..MAX_DEVICES {
        entry = entry.read(PREVIOUS);
        if entry == head {
            break;
        }
        let device = entry.0 - u64::from(constant!(CALL_LAYOUT.dev_list));
        if find_pod_link(device) != 0 {
            return device;
        }
    }
    0
}

/// The ifindex that stands for a pod's device in the records, usually its peer's. 0 if it does not lead to the node.
#[inline(always)]
pub(crate) fn pod_link(device: NetDevice) -> u32 {
    find_pod_link(device.0.0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_pod_link(device: u64) -> u32 {
    let device = NetDevice(Pointer(device));
    let Some(peer) = device.peer() else { return stacked_link(device.netns(), device.ifindex()) };
    let is_pods =
        peer.netns() == config().netns && is_number_listed(ConditionKind::PodLink, peer.ifindex());
    if is_pods { peer.ifindex() } else { 0 }
}

/// The same for a netkit interface alone.
#[inline(always)]
pub(crate) fn netkit_link(device: NetDevice) -> u32 {
    let Some(peer) = device.peer() else { return 0 };
    let is_nodes = peer.netns() == config().netns
        && is_number_listed(ConditionKind::NetkitLink, peer.ifindex());
    if is_nodes { peer.ifindex() } else { 0 }
}

/// The same for a macvlan or ipvlan interface alone.
#[inline(always)]
pub(crate) fn stacked_link(netns: u32, ifindex: u32) -> u32 {
    let Some(index) = STACKED.get_ptr(stacked_key(netns, ifindex)) else { return 0 };
    // SAFETY: the map is preallocated, so the element's memory stays valid. The kernel may reuse it for another key
    // meanwhile, so no reference is made.
    unsafe { index.read_volatile() }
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

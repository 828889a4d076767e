//! The tracepoints that see a program call an address, before there is any packet.
//!
//! TCP's changes of state give a call's beginning and its end. A call that finds no route fails before its
//! socket changes state, and UDP has no states, so the route lookups give those. A probe on the system
//! call itself would slow every system call on the machine.

use aya_ebpf::{
    helpers::{bpf_get_current_pid_tgid, generated::bpf_get_current_task},
    macros::raw_tracepoint,
    programs::RawTracePointContext,
};
use tracer_common::{Address, CallSection, CallStep, Hints, Source, Tuple};

use crate::{
    emit::emit,
    follow::{Interest, Spot, is_from_udp_client, lookup, matches, now},
    kernel::{Device, Pointer, blur, netns_inode},
    maps::{HINTS, constant, settings},
    namespace::{first_address4, first_address6, pod_device, pod_link},
    parse::{TCP, UDP, address_v6},
};

// From the kernel's user API.
const TCP_ESTABLISHED: u32 = 1;
const TCP_SYN_SENT: u32 = 2;
const ECONNREFUSED: i32 = 111;
const EAGAIN: i32 = 11;
const RT_TABLE_MAIN: u32 = 254;
const RT_TABLE_LOCAL: u32 = 255;
const RTF_REJECT: u32 = 0x200;
/// A lookup for a packet that the namespace itself sends has the loopback as its incoming link.
const LOOPBACK: u32 = 1;

/// `inet_sock_set_state(socket, old, new)`
#[raw_tracepoint(tracepoint = "inet_sock_set_state")]
pub(crate) fn viptrace_socket(context: RawTracePointContext) -> i32 {
    let (socket, old, new) =
        (Pointer(context.arg(0)), context.arg::<u32>(1), context.arg::<u32>(2));
    if (old != TCP_SYN_SENT && new != TCP_SYN_SENT)
        || socket.read::<u16>(constant!(CALL_LAYOUT.sock_protocol)) != u16::from(TCP)
    {
        return 0;
    }
    let tuple = Tuple {
        src: address_v6(&socket.read(constant!(CALL_LAYOUT.sock_source))),
        dst: address_v6(&socket.read(constant!(CALL_LAYOUT.sock_destination))),
        sport: socket.read(constant!(CALL_LAYOUT.sock_source_port)),
        dport: socket.read(constant!(CALL_LAYOUT.sock_destination_port)),
        proto: TCP.into(),
    };
    if !may_match(&tuple) {
        return 0;
    }
    let step = match new {
        TCP_SYN_SENT => CallStep::Begun,
        TCP_ESTABLISHED => CallStep::Established,
        _ if tuple.sport == 0 => CallStep::NoFreePort,
        _ if socket.read::<i32>(constant!(CALL_LAYOUT.sock_error)) == ECONNREFUSED => {
            CallStep::Refused
        }
        _ => CallStep::Unanswered,
    };
    // The packets of a flow that is followed tell how its call ended.
    if !is_in_caller(step) && lookup(&tuple, &mut Spot::new(0, false)) != Interest::None {
        return 0;
    }
    let net = socket.read(constant!(LAYOUT.sock_net));
    record(Source::SocketState, &mut Call { tuple, net, socket, step });
    0
}

/// `fib_table_lookup(table, key, next_hop, error)`
#[raw_tracepoint(tracepoint = "fib_table_lookup")]
pub(crate) fn viptrace_route4(context: RawTracePointContext) -> i32 {
    let (table, key, error) =
        (context.arg::<u32>(0), Pointer(context.arg(1)), context.arg::<i32>(3));
    // That a table has no route is the rule for all but the main one.
    if error == -EAGAIN && table != RT_TABLE_MAIN {
        return 0;
    }
    let Some(proto) = protocol_of_call(key) else { return 0 };
    let source = key.read(constant!(CALL_LAYOUT.flow4.source));
    let tuple = Tuple {
        src: Address::v4(source),
        dst: Address::v4(key.read(constant!(CALL_LAYOUT.flow4.destination))),
        sport: key.read(constant!(CALL_LAYOUT.flow4.source_port)),
        dport: key.read(constant!(CALL_LAYOUT.flow4.destination_port)),
        proto,
    };
    routed(Source::Route4, tuple, error != 0);
    0
}

/// `fib6_table_lookup(net, result, table, key)`
#[raw_tracepoint(tracepoint = "fib6_table_lookup")]
pub(crate) fn viptrace_route6(context: RawTracePointContext) -> i32 {
    let (result, table, key) =
        (Pointer(context.arg(1)), Pointer(context.arg(2)), Pointer(context.arg(3)));
    let Some(proto) = protocol_of_call(key) else { return 0 };
    if table.read::<u32>(constant!(CALL_LAYOUT.table6_id)) == RT_TABLE_LOCAL {
        return 0;
    }
    let route: Pointer = result.read(constant!(CALL_LAYOUT.result6_route));
    let tuple = Tuple {
        src: address_v6(&key.read(constant!(CALL_LAYOUT.flow6.source))),
        dst: address_v6(&key.read(constant!(CALL_LAYOUT.flow6.destination))),
        sport: key.read(constant!(CALL_LAYOUT.flow6.source_port)),
        dport: key.read(constant!(CALL_LAYOUT.flow6.destination_port)),
        proto,
    };
    routed(
        Source::Route6,
        tuple,
        route.read::<u32>(constant!(CALL_LAYOUT.route6_flags)) & RTF_REJECT != 0,
    );
    0
}

/// `None` for the lookups of forwarded packets, which are most.
#[inline(always)]
fn protocol_of_call(key: Pointer) -> Option<u32> {
    let proto: u8 = key.read(constant!(CALL_LAYOUT.flow_protocol));
    let is_own = (proto == TCP || proto == UDP)
        && key.read::<u32>(constant!(CALL_LAYOUT.flow_link)) == LOOPBACK;
    if is_own { Some(proto.into()) } else { None }
}

/// A lookup names no socket and no namespace. One that has no source yet is made by the calling process.
#[inline(always)]
fn routed(source: Source, tuple: Tuple, has_failed: bool) {
    let step = if has_failed { CallStep::NoRoute } else { CallStep::Begun };
    let is_wanted = match has_failed {
        true => lacks_source(&tuple),
        false => is_from_udp_client(&tuple) && may_match(&tuple),
    };
    let is_tunnel = tuple.proto == u32::from(UDP)
        && matches!(HINTS.get(0), Some(hints) if Hints::get(&hints.tunnel_ports, tuple.dport));
    if is_wanted && !is_tunnel && tuple.dport != 0 {
        let [proxy, net] = constant!(CALL_LAYOUT.task_net);
        let net = current_task().read::<Pointer>(proxy).read(net);
        record(source, &mut Call { tuple, net, socket: Pointer::NULL, step });
    }
}

struct Call {
    tuple: Tuple,
    net: Pointer,
    socket: Pointer,
    step: CallStep,
}

#[inline(always)]
fn record(source: Source, call: &mut Call) {
    blur(call);
    let has_failed = matches!(call.step, CallStep::NoRoute | CallStep::NoFreePort);
    let mut spot = Spot::new(call.socket.0, has_failed);
    if netns_inode(call.net) != settings().netns {
        let device = pod_device(call.net);
        if device.is_null() {
            return;
        }
        spot.ifindex = pod_link(Device(device));
        if lacks_source(&call.tuple) {
            call.tuple.src = if source == Source::Route4 {
                first_address4(device)
            } else {
                first_address6(device)
            };
        }
    }
    blur(call);
    // A socket that is not connected looks its route up for every datagram.
    let is_known = source != Source::SocketState
        && !has_failed
        && lookup(&call.tuple, &mut spot) != Interest::None;
    if is_known || !matches(&call.tuple, &spot) {
        return;
    }
    spot.time = now();
    emit::<CallSection, 0>(source, Interest::Fresh, &spot, |record| {
        let section = &mut record.section;
        (section.tuple, section.step, section.pid) = (call.tuple, call.step as u32, 0);
        if is_in_caller(call.step) {
            describe_process(section);
        }
    });
}

#[inline(always)]
fn describe_process(section: &mut CallSection) {
    let task = current_task();
    section.pid = (bpf_get_current_pid_tgid() >> 32) as u32;
    section.name = task
        .read::<Pointer>(constant!(CALL_LAYOUT.task_leader))
        .read(constant!(CALL_LAYOUT.task_name));
    let [set, cgroup, node, name] = constant!(CALL_LAYOUT.task_cgroup);
    let node = task.read::<Pointer>(set).read::<Pointer>(cgroup).read::<Pointer>(node);
    node.read::<Pointer>(name).copy_text(&mut section.cgroup);
}

/// Whether the kernel takes this step while it runs the calling process.
#[inline(always)]
fn is_in_caller(step: CallStep) -> bool {
    matches!(step, CallStep::Begun | CallStep::NoRoute | CallStep::NoFreePort)
}

#[inline(always)]
fn current_task() -> Pointer {
    // SAFETY: the helper has no preconditions.
    Pointer(unsafe { bpf_get_current_task() })
}

#[inline(always)]
fn lacks_source(tuple: &Tuple) -> bool {
    tuple.src == Address::default() || tuple.src == Address::v4(0)
}

/// Turns most calls away before their namespace is looked at.
#[inline(always)]
fn may_match(tuple: &Tuple) -> bool {
    let Some(hints) = HINTS.get(0) else { return false };
    let is_hinted =
        |address: Address| Hints::get(&hints.addresses, Hints::address_index(address.last_word()));
    is_hinted(tuple.src) || is_hinted(tuple.dst)
}

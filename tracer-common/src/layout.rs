//! Where the running kernel keeps what the probes read. User space fills this in from BTF.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// An offset or argument position that this kernel does not have.
pub const ABSENT: u32 = u32::MAX;

/// Byte offsets of the fields that every probe reads.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
pub struct Layout {
    pub skb_dev: u32,
    pub skb_sk: u32,
    pub skb_dst: u32,
    /// [`ABSENT`] where conntrack is not built, or its structures are not described.
    pub skb_nfct: u32,
    pub skb_len: u32,
    pub skb_iif: u32,
    pub skb_mark: u32,
    pub skb_protocol: u32,
    pub skb_head: u32,
    pub skb_data: u32,
    pub skb_tail: u32,
    pub skb_end: u32,
    /// The part of `skb->cb` that a tc program knows as `cb`.
    pub skb_control: u32,
    pub shared_gso_size: u32,
    pub skb_network_header: u32,
    pub skb_mac_header: u32,
    pub dev_ifindex: u32,
    pub dev_net: u32,
    /// The driver's own data. A veth's starts with its peer.
    pub dev_private: u32,
    pub net_inode: u32,
    pub sock_net: u32,
    pub dst_dev: u32,
    pub ct_original: u32,
    pub ct_reply: u32,
    pub ct_status: u32,
    pub ct_net: u32,
    pub ct_zone: u32,
    /// The BTF id of a struct of [`CAST_BYTES`] or more, all in plain words. 0 where the kernel has no cast.
    pub cast_type: u32,
}

/// The probes call a helper of this number where they cast an address. No kernel has it: the loader replaces each call.
pub const CAST_MARK: u32 = 0x7669_7063;
/// The most that is read after one cast.
pub const CAST_BYTES: usize = 64;

/// What the probes need to know of modules. A module can be loaded during a trace, so this is in a map.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
pub struct ModuleLayout {
    /// The position of the format string in each function that reports an invalid packet.
    pub invalid_packet_arg: u32,
    pub invalid_state_arg: u32,
    pub rules: RuleLayout,
    pub ovs: OvsLayout,
}

/// Offsets in Open vSwitch's `sw_flow_key`, and that of the command in an upcall.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
pub struct OvsLayout {
    pub recirculation: u32,
    pub hash: u32,
    pub ether_type: u32,
    pub proto: u32,
    /// The source and then the destination, of each.
    pub ports: u32,
    pub addresses4: u32,
    pub addresses6: u32,
    pub ct_state: u32,
    pub ct_zone: u32,
    pub ct_mark: u32,
    pub ct_label: u32,
    pub upcall_command: u32,
}

/// A pointer that `__nft_trace_packet` gets as an argument on some kernels, and inside its
/// `nft_traceinfo` on others.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
pub struct ArgumentSource {
    pub arg: u32,
    /// The field of that argument, or [`ABSENT`] for the argument itself.
    pub field: u32,
}

/// What the rule probe reads.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
pub struct RuleLayout {
    pub packet: ArgumentSource,
    pub verdict: ArgumentSource,
    pub rule: ArgumentSource,
    pub base_chain: ArgumentSource,
    pub type_arg: u32,
    pub packet_skb: u32,
    pub verdict_code: u32,
    /// The 64-bit word that holds a rule's handle, and the handle's bit field in it.
    pub handle_word: u32,
    pub handle_shift: u32,
    pub handle_bits: u32,
    /// Offsets in `nft_base_chain`.
    pub chain_policy: u32,
    pub chain_name: u32,
    pub chain_table: u32,
    pub table_name: u32,
    /// The byte that holds a table's family in its low bits, and their mask.
    pub table_family: u32,
    pub table_family_mask: u32,
}

/// What the probes on sockets and route lookups read.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
pub struct CallLayout {
    /// Both addresses are IPv6, or IPv4 mapped into that.
    pub sock_source: u32,
    pub sock_destination: u32,
    pub sock_source_port: u32,
    pub sock_destination_port: u32,
    pub sock_protocol: u32,
    pub sock_error: u32,
    pub task_leader: u32,
    pub task_name: u32,
    /// The offsets of the pointers that lead from a task to its network namespace, and to its cgroup's name.
    pub task_net: [u32; 2],
    pub task_cgroup: [u32; 4],
    /// The head of a namespace's list of devices, and the `list_head` in a device.
    pub net_devices: u32,
    pub dev_list: u32,
    /// The pointers that lead from a device to its first `in_ifaddr`, and the address in that.
    pub dev_address4: [u32; 3],
    /// A device's `inet6_dev`, its list of addresses, and the `list_head` and the address in an `inet6_ifaddr`.
    pub dev_ipv6: u32,
    pub ipv6_addresses: u32,
    pub address6_list: u32,
    pub address6: u32,
    pub flow_link: u32,
    pub flow_protocol: u32,
    pub flow4: FlowLayout,
    pub flow6: FlowLayout,
    pub result6_route: u32,
    pub route6_flags: u32,
    pub table6_id: u32,
}

/// Offsets in a `flowi4` or a `flowi6`, the key of a route lookup.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
pub struct FlowLayout {
    pub source: u32,
    pub destination: u32,
    pub source_port: u32,
    pub destination_port: u32,
}

/// What the probes read to learn a system call's arguments, and which BPF programs are at its cgroup's socket hooks.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
pub struct HookLayout {
    /// Without `bpf_task_pt_regs`, a task's registers are found this far into its stack.
    pub task_stack: u32,
    pub stack_registers: u32,
    /// Among the registers, a system call's number and its first five arguments.
    pub call_number: u32,
    pub call_arguments: [u32; 5],
    /// The numbers of those system calls.
    pub connect: u32,
    pub sendto: u32,
    pub sendmsg: u32,
    pub sendmmsg: u32,
    /// The pointers that lead from a task to its table of files, and from a file to its `struct sock`.
    pub task_files: [u32; 3],
    pub file_sock: [u32; 2],
    /// Where a cgroup has its programs for each hook, in IPv4 and in IPv6.
    pub connect_programs: [u32; 2],
    pub send_programs: [u32; 2],
    pub receive_programs: [u32; 2],
    /// The first item of such a list, and an item's size.
    pub list_items: u32,
    pub item_size: u32,
    /// The offsets that lead from a `bpf_prog` to its id.
    pub program_id: [u32; 2],
}

//! Tells which kernel modules are loaded or built in. Nothing here loads a module.

use std::fs;

/// The modules that viptrace asks about, each with a function whose presence in vmlinux's BTF shows it to be built in.
const KNOWN: [(&str, &str); 12] = [
    ("bridge", "br_handle_frame"),
    ("ip_vs", "ip_vs_nat_xmit"),
    ("ipvlan", "ipvlan_start_xmit"),
    ("macvlan", "macvlan_start_xmit"),
    ("netkit", "netkit_xmit"),
    ("nf_conntrack", "nf_conntrack_in"),
    ("nf_conntrack_netlink", "ctnetlink_dump_table"),
    ("nf_nat", "nf_nat_setup_info"),
    ("nf_tables", "nft_do_chain"),
    ("openvswitch", "ovs_execute_actions"),
    ("veth", "veth_xmit"),
    ("xfrm_user", "xfrm_user_rcv_msg"),
];

#[derive(Clone, Default)]
pub(crate) struct Modules {
    built_in: Vec<&'static str>,
}

impl Modules {
    pub(super) fn new(has_function: impl Fn(&str) -> bool) -> Self {
        let built_in = KNOWN.into_iter().filter(|(_, function)| has_function(function));
        Self { built_in: built_in.map(|(module, _)| module).collect() }
    }

    /// Whether it is built in, or has finished loading by now.
    pub(crate) fn has(&self, module: &str) -> bool {
        self.built_in.contains(&module)
            || matches!(fs::read_to_string(format!("/sys/module/{module}/initstate")), Ok(it) if it.trim() == "live")
    }
}

pub(crate) fn loaded_modules() -> Vec<String> {
    let list = fs::read_to_string("/proc/modules").unwrap_or_default();
    list.lines().filter_map(|line| line.split(' ').next()).map(str::to_owned).collect()
}

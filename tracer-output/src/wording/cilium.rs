//! Cilium's numbers, in words. They are those of its `bpf/lib/drop_reasons.h`, and of its reserved identities.

const POLICY: &str = "allow this traffic in a network policy that selects the pod (cilium-dbg policy get lists them)";
const AGENT: &str = "see in the log of Cilium's agent on this node what it has failed to write";
const MONITOR: &str =
    "cilium-dbg monitor --type drop, in the agent's pod, gives Cilium's own words for it";

/// What a drop reason means, and what to do about it.
pub(super) fn reason(number: u8) -> (&'static str, &'static str) {
    match number {
        132 => (
            "its source is not the pod's own address",
            "have the pod send from the address that Cilium gave it",
        ),
        133 => ("no policy allows it", POLICY),
        181 => (
            "a policy's deny rule matches it",
            "find the deny rule that selects the pod (cilium-dbg policy get), and narrow it",
        ),
        189 => (
            "a policy requires authentication first",
            "check Cilium's mutual authentication and its SPIRE agent",
        ),
        140 => ("a part of the datapath is missing (a missed tail call)", AGENT),
        151 => (
            "its address is unroutable, such as that of a pod that is gone",
            "check that the address still belongs to a pod (kubectl get pods -A -o wide, cilium-dbg endpoint list)",
        ),
        155 => (
            "its conntrack map took no new entry",
            "see how full the map is (cilium-dbg bpf ct list), and raise bpf-ct-global-tcp-max or bpf-ct-global-any-max",
        ),
        158 => (
            "the service has no backend",
            "see why its pods are not ready (kubectl get endpointslices), and whether its traffic policy is Local",
        ),
        160 => ("no tunnel end is known for it", AGENT),
        162 => (
            "it was too far over the pod's bandwidth limit",
            "raise the pod's egress-bandwidth annotation",
        ),
        167 => (
            "masquerading found no mapping for it",
            "see how full the NAT map is (cilium-dbg bpf nat list), and raise bpf-nat-global-max",
        ),
        169 => (
            "the node has no route or neighbour for it",
            "check the node's route to it (ip route get ADDRESS)",
        ),
        174 => (
            "a cluster IP was called from outside the cluster",
            "call a NodePort or a load balancer, or set bpf-lb-external-clusterip",
        ),
        175 => ("the first fragment of its datagram was not seen", "keep datagrams below the MTU"),
        177 => (
            "its source is outside the service's loadBalancerSourceRanges",
            "add the client to those ranges",
        ),
        182 => ("its VLAN is not allowed", "add the VLAN to vlan-bpf-bypass"),
        194 | 204 => (
            "its egress gateway is missing, or has no address",
            "check the egress gateway policy that selects the pod",
        ),
        195 => (
            "it would have left unencrypted",
            "check that both nodes have their WireGuard peers (cilium-dbg encrypt status)",
        ),
        196 => ("its time to live ran out", "look for a routing loop"),
        202 | 203 => ("the datapath is not ready for it yet", AGENT),
        _ => ("a reason that viptrace does not know", MONITOR),
    }
}

pub(super) fn identities((source, destination): (u32, u32)) -> String {
    format!("it went from the identity {} to {}", identity(source), identity(destination))
}

fn identity(number: u32) -> String {
    let name = match number {
        0 => "unknown",
        1 => "host",
        2 => "world",
        3 => "unmanaged",
        4 => "health",
        5 => "init",
        6 => "remote-node",
        7 => "kube-apiserver",
        8 => "ingress",
        9 => "world-ipv4",
        10 => "world-ipv6",
        _ => return number.to_string(),
    };
    format!("{number} ({name})")
}

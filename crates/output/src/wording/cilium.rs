//! Cilium's numbers, in words. They are those of its `bpf/lib/drop_reasons.h`, and of its reserved identities.

use tracer_model::record::{BpfProgram, CiliumDrop};

const NOT_ALLOWED: u8 = 133;
const DENIED: u8 = 181;
/// The program for what a pod sends. It also runs the ingress policy of a receiver on the same node.
const FROM_POD: &str = "cil_from_container";

const POLICY: &str = "allow this traffic in a network policy that selects the pod (cilium-dbg policy get lists them)";
const AGENT: &str = "see in the log of Cilium's agent on this node what it has failed to write";
const MONITOR: &str =
    "cilium-dbg monitor --type drop, in the agent's pod, gives Cilium's own words for it";

/// Whose policy has dropped a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Enforcer {
    Sender,
    Receiver,
}

/// `None` for a drop that is no policy's, for the host firewall's, and where the notice does not tell.
pub(super) fn enforcer(notice: CiliumDrop, programs: &[BpfProgram]) -> Option<Enforcer> {
    match notice.receiver.filter(|_| matches!(notice.reason, NOT_ALLOWED | DENIED))? {
        0 => programs.iter().any(|it| it.name == FROM_POD).then_some(Enforcer::Sender),
        _ => Some(Enforcer::Receiver),
    }
}

/// [`reason`] for a policy's drop, with the pod that the policy selects.
pub(super) fn denial(notice: CiliumDrop, enforcer: Enforcer, pod: &str) -> (String, String) {
    let (direction, preposition) = match enforcer {
        Enforcer::Sender => ("egress", "out of"),
        Enforcer::Receiver => ("ingress", "into"),
    };
    match notice.reason {
        DENIED => (
            format!("an {direction} deny rule of a policy that selects {pod} matches it"),
            format!(
                "find the {direction}Deny rule that selects {pod} (cilium-dbg policy get), and narrow it"
            ),
        ),
        _ => (
            format!("no policy allows it {preposition} {pod} ({direction})"),
            format!(
                "allow this traffic in the {direction} rules of a network policy that selects {pod} (cilium-dbg policy get lists them)"
            ),
        ),
    }
}

/// What a drop reason means, and what to do about it.
pub(super) fn reason(number: u8) -> (&'static str, &'static str) {
    match number {
        132 => (
            "its source is not the pod's own address",
            "have the pod send from the address that Cilium gave it",
        ),
        NOT_ALLOWED => ("no policy allows it", POLICY),
        DENIED => (
            "a policy's deny rule matches it",
            "find the deny rule that selects the pod (cilium-dbg policy get), and narrow it",
        ),
        189 => (
            "a policy requires authentication first",
            "check Cilium's mutual authentication and its SPIRE agent",
        ),
        136 => (
            "it is too big for the outgoing interface, and may not be fragmented",
            "give the pod the MTU of Cilium's routes (ip route), and let ICMP's \"fragmentation needed\" reach its sender",
        ),
        137 | 142 => (
            "its IP protocol is one that Cilium does not handle",
            "use TCP, UDP or ICMP, or set enable-sctp or enable-extended-ip-protocols",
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
        197 => (
            "the node that it goes to or comes from has no node id, which IPsec needs",
            "check that the agent knows that node (cilium-dbg nodeid list), and see in its log why it does not",
        ),
        198 => (
            "it was over a rate limit of the datapath, such as that on its ICMPv6 errors",
            "find what causes so many, such as calls to a service with no backend (cilium-dbg monitor --type drop)",
        ),
        206 => (
            "its destination has a null route",
            "see why the address has a null route in Cilium's ipcache (cilium-dbg bpf ipcache get ADDRESS)",
        ),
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

#[cfg(test)]
mod tests {
    use tracer_model::record::Hook;

    use super::*;

    #[test]
    fn a_denial_on_the_senders_interface_is_the_receivers_if_it_names_an_endpoint() {
        let whose = |name: &str, reason, receiver| {
            let program = BpfProgram { name: name.to_owned(), id: 1, hook: Hook::TcxIngress };
            enforcer(CiliumDrop { reason, identities: None, receiver }, &[program])
        };
        for reason in [133, 181] {
            assert_eq!(whose(FROM_POD, reason, Some(1503)), Some(Enforcer::Receiver));
            assert_eq!(whose("cil_from_netdev", reason, Some(1503)), Some(Enforcer::Receiver));
            assert_eq!(whose(FROM_POD, reason, Some(0)), Some(Enforcer::Sender));
            assert_eq!(whose("cil_from_netdev", reason, Some(0)), None);
            assert_eq!(whose(FROM_POD, reason, None), None);
        }
        assert_eq!(whose(FROM_POD, 155, Some(1503)), None);
    }

    #[test]
    fn these_reasons_have_words() {
        for number in [136, 137, 142, 197, 198, 206] {
            assert_ne!(reason(number), reason(255), "{number}");
        }
    }
}

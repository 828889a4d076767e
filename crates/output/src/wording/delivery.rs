//! Neighbours, MTUs, and drops that only the kernel's drop reason explains.

use std::net::IpAddr;

use tracer_model::{
    finding::{Bottleneck, DropNote, NeighbourPlace, NeighbourRole, Witness},
    named::{NamedEndpoint, NamedLink},
    net::{Direction, Proto},
};

use super::{
    draft::{Draft, EvidenceLabel::*, link_or_node},
    reasons::{advice, explain_drop},
};

pub(super) const MTU_FIX: &str =
    "set the pods' MTU to the smallest on the path, less any tunnel's overhead";

fn discovery(witness: &Witness) -> &'static str {
    if witness.wire().dst.is_ipv6() { "neighbour discovery" } else { "ARP" }
}

/// The witness's size, with that of the tunnel's packet around it.
pub(super) fn size(witness: &Witness) -> String {
    let length = witness.length;
    let Some(tunnel) = witness.tunnel else { return format!("{length} bytes") };
    format!("{length} bytes ({} in {})", length + u32::from(tunnel.overhead), tunnel.kind.name())
}

impl Draft<'_> {
    pub(super) fn neighbour_table_full(self) -> Self {
        self.message("the neighbour table is full")
            .packet("was dropped for want of an entry for its next hop")
            .fix("raise net.ipv4.neigh.default.gc_thresh2 and gc_thresh3, and their IPv6 twins")
    }

    pub(super) fn neighbour_silent(
        self,
        address: IpAddr,
        place: &NeighbourPlace,
        role: NeighbourRole,
    ) -> Self {
        let witness = self.witness;
        let is_silent = format!("{address} does not answer {}", discovery(witness));
        let draft = self.message(match place {
            NeighbourPlace::Link(link) => format!("{is_silent} on {}", link_or_node(link)),
            NeighbourPlace::Pod(link) => {
                format!("{is_silent} in the pod behind {}", link_or_node(link))
            }
            NeighbourPlace::Remote(node) => format!("{is_silent} at {node}"),
            NeighbourPlace::Bridge(bridge) => {
                format!("no pod on {bridge} has the address {address}")
            }
        });
        let draft = match role {
            NeighbourRole::TunnelEnd => draft
                .seen(format!("{address} is the far end of the tunnel to {}", witness.tuple.dst))
                .fix("restart the CNI's agent on this node, which writes a tunnel's neighbour entries"),
            NeighbourRole::TunnelUnderlay => draft
                .seen(format!("{address} is on the path to the tunnel's remote end, for {}", witness.tuple.dst))
                .fix(
                    "check that the peer node is up, and the address that it advertises to the CNI; a node with \
                     several can pick the wrong one",
                ),
            NeighbourRole::Backend => draft
                .seen(format!("{address} is a backend of {}", witness.service))
                .fix("check that the pod still exists; if not, its endpoint is stale (kubectl get endpointslices)"),
            NeighbourRole::HostPort => draft
                .seen(format!("a hostPort rule sent {} to {address}", witness.service))
                .fix("check that a pod still has that address; if not, its hostPort rule is left over: delete it from CNI-HOSTPORT-DNAT"),
            NeighbourRole::Other => draft.fix("check that the address is up, and reachable on that interface"),
        };
        match (draft.dropped(), place) {
            (_, NeighbourPlace::Bridge(bridge)) => draft.packet(format!(
                "went to the MAC address that {address} last had; no port of {bridge} has that any more"
            )),
            (None, NeighbourPlace::Pod(_)) => {
                draft.packet("has not left the pod, which is still asking for that address")
            }
            (Some(_), _) => draft.packet("waited for its link-layer address, and was dropped"),
            (None, NeighbourPlace::Remote(_)) => draft,
            (None, _) => draft.packet("has not left the node, which is still asking for that address"),
        }
    }

    pub(super) fn gateway_silent(self, pod: &NamedLink, bridge: Option<&(String, bool)>) -> Self {
        let discovery = discovery(self.witness);
        let draft = self
            .message(format!("the pod behind {pod} gets no answer to {discovery} from its gateway"))
            .packet("waited for the gateway's address, and never left the pod");
        match bridge {
            Some((bridge, has_address)) => draft
                .add_if(!has_address, Node, &format!("{bridge} has no address"))
                .fix(format!("check that {bridge} is up, and has the address that the pod's default route goes by")),
            None => draft.fix(format!(
                "check that the node answers for the gateway on {}; with Calico that takes proxy_arp \
                 there, and a default route on the node",
                pod.name
            )),
        }
    }

    pub(super) fn too_big(self, bottleneck: &Bottleneck) -> Self {
        let witness = self.witness;
        let place = match bottleneck {
            Bottleneck::Link { link, mtu } => format!("{}, whose MTU is {mtu}", link.name),
            Bottleneck::Remote { from, mtu } => {
                format!("an interface of {from}, whose MTU is {mtu}")
            }
            Bottleneck::Path { mtu } => format!("the path, whose MTU is {mtu}"),
            Bottleneck::Beyond(link) => format!("the interface beyond {}", link_or_node(link)),
            Bottleneck::InPod { pod, link, mtu } => {
                format!("{link} in the pod behind {pod}, whose MTU is {mtu}")
            }
            Bottleneck::Unknown => "its outgoing interface".to_owned(),
        };
        let told = match witness.icmp {
            // The outcome says what became of an error that refused a datagram.
            Some(_) if witness.tuple.proto != Proto::TCP => None,
            Some(it) => {
                let effect = match it.was_dropped {
                    true => "which was dropped short of the sender",
                    false => "but the sender did not adapt",
                };
                Some(format!("{} sent ICMP {}, {effect}", it.from, it.error.meaning))
            }
            None => Some("no ICMP error reached the sender".to_owned()),
        };
        self.message(format!("a packet of {} is too big for {place}", size(witness)))
            .packet("did not get through")
            .seen(told)
            .fix(format!("{MTU_FIX}, and let ICMP \"too big\" errors through"))
    }

    pub(super) fn duplicated(
        self,
        receiver: &NamedEndpoint,
        copies: u8,
        promiscuous: Option<&str>,
    ) -> Self {
        let draft = self
            .message(format!("one packet reached {receiver} more than once"))
            .left(format!(" {copies} times"));
        match promiscuous {
            Some(bridge) => draft
                .node(format!("{bridge} is promiscuous"))
                .fix("use either a promiscuous bridge or hairpin mode, not both"),
            None => {
                draft.fix("look for what copies packets: a TEE or dup rule, or a tc mirred action")
            }
        }
    }

    pub(super) fn kernel_drop(self, note: &DropNote) -> Self {
        let Some((dropped, link)) = self.dropped() else { return self };
        let (source, to) = (self.source(), self.witness.tuple.dst);
        let deed = format!("dropped the packet: {}", explain_drop(dropped));
        let draft = match dropped.in_pod {
            true => self.message(format!("the pod behind {} {deed}", link_or_node(link))),
            false => self.node_message(deed),
        };
        let reason = dropped.reason.as_ref().map(|it| format!("the kernel's reason: {it}"));
        let function = dropped.function.as_ref().map(|it| format!("the kernel's function: {it}"));
        let draft = draft.packet(format!("came from {source}")).seen(reason.or(function));
        let draft =
            if draft.witness.direction == Direction::Original { draft.listener() } else { draft };
        match note {
            DropNote::WrongMacForNode { sent_to, link, own, is_tunnel, sender } => {
                let own = own.map_or("another".to_owned(), |mac| mac.to_string());
                let sender = sender.as_ref().map_or("the sending node".to_owned(), ToString::to_string);
                draft.node(format!("it was sent to {sent_to}, but the address of {link} is {own}")).fix(match is_tunnel {
                    true => format!(
                        "restart the CNI's agent on {sender}, whose neighbour and FDB entries for this tunnel end have the \
                         old MAC address; if it writes {sent_to} again, the receiving node still announces that"
                    ),
                    false => "the sender has a stale neighbour entry: delete it there (ip neigh del)".to_owned(),
                })
            }
            DropNote::Flooded { sent_to, bridge } => draft
                .message(format!("no pod on {bridge} has the MAC address {sent_to}, which the packet for {to} was sent to"))
                .fix(format!(
                    "check that a pod still has {to} (kubectl get pods -A -o wide); if one does, its sender's neighbour \
                     entry is stale"
                )),
            DropNote::WrongMacInPod { pod, neighbour, own } => draft
                .message(format!("the pod behind {pod} has the wrong MAC address for {}", neighbour.address))
                .node(format!("the pod's entry: {neighbour}"))
                .node(own.map(|own| format!("the node's address on that interface is {own}")))
                .fix(format!(
                    "in the pod's network namespace, ip neigh del {} dev {}; if its CNI wrote the entry, find what changed the \
                     MAC address afterwards, such as udev's MACAddressPolicy",
                    neighbour.address, neighbour.link
                )),
            DropNote::WrongMacForPod { sent_to, link, is_permanent } => draft
                .node(format!("it was sent to {sent_to}, which is not the pod's"))
                .add_if(*is_permanent, Node, "that neighbour entry is permanent, so the kernel never checks it")
                .fix(format!("delete the stale neighbour entry where it was sent from: on the node, ip neigh del {to} dev {link}")),
            DropNote::NoForwardingEntry { mac, link } => draft
                .node(format!("{link} has no FDB entry for {mac}, the tunnel end for {to}"))
                .fix("restart the CNI's agent on this node, which writes those entries (bridge fdb)"),
            DropNote::Sysctls(sysctls) => sysctls.iter().fold(draft, Draft::sysctl).fix(advice(dropped)),
        }
    }
}

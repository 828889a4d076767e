//! Nodes whose services are an eBPF dataplane's. They have no netfilter rule, and the backend is `{api}`.

use anyhow::Result;
use aya::programs::TcAttachType::{Egress, Ingress};
use nix::net::if_::if_nametoindex;

use super::dataplane::{Dataplane, Delivery, Hook, Maps, PodEntry};
use super::wiring::POD_GATEWAY_MAC;
use super::{Attachment, Lab, Role};

const PODS: [Role; 2] = [Role::Client, Role::Api];
/// The program that is no product's.
const PLAIN: &str = "forward_from_pod";

impl Lab {
    pub fn dataplane(&self) -> &Dataplane {
        self.dataplane
            .get_or_init(|| Dataplane::load(self.family).expect("the lab's dataplane loads"))
    }

    /// Programs on the pods' interfaces translate, and redirect straight into the pods.
    pub fn tc_balancer(&self) -> Result<()> {
        self.balancer(PLAIN, Hook::Tc(Ingress), Delivery::Peer, Maps::Cilium)
    }

    pub fn filter_balancer(&self) -> Result<()> {
        self.balancer(PLAIN, Hook::Filter(Ingress), Delivery::Egress, Maps::Cilium)
    }

    /// The programs only translate, and conntrack then sees each packet. A reply is translated back as it leaves.
    pub fn routed_balancer(&self) -> Result<()> {
        self.balancer(PLAIN, Hook::Tc(Ingress), Delivery::Routes, Maps::Cilium)?;
        self.register(Role::Client, Delivery::Routes, false)?;
        self.iptables("filter", "-A FORWARD -m conntrack --ctstate NEW -j ACCEPT")?;
        self.dataplane().attach(self.node(), "guard_pod", "caliclient", Hook::Tc(Egress))
    }

    /// [`Self::tc_balancer`] under Cilium's names, with its maps pinned.
    pub fn like_cilium(&self) -> Result<()> {
        self.balancer("cil_from_container", Hook::Tc(Ingress), Delivery::Peer, Maps::Cilium)?;
        let names = ["services_v2", "backends_v3"]
            .map(|name| format!("cilium_lb{}_{name}", self.family.pick(4, 6)));
        self.pin_maps(&[(&names[0], &names[0]), (&names[1], &names[1])])
    }

    pub fn like_calico(&self) -> Result<()> {
        self.balancer("cali_tc_preamble", Hook::Tc(Ingress), Delivery::Egress, Maps::Calico)?;
        self.pin_maps(&[
            ("cali_v4_nat_fe3", "cali_v4_nat_fe3"),
            ("cali_v4_nat_be", "cali_v4_nat_be"),
        ])
    }

    /// [`Self::like_cilium`], but what is pinned under the name of the map of services has another layout.
    pub fn like_another_cilium(&self) -> Result<()> {
        self.balancer("cil_from_container", Hook::Tc(Ingress), Delivery::Peer, Maps::Cilium)?;
        self.pin_maps(&[
            ("reordered_services", "cilium_lb4_services_v2"),
            ("cilium_lb4_backends_v3", "cilium_lb4_backends_v3"),
        ])
    }

    /// Programs at these socket hooks translate, and the node routes.
    pub fn socket_balancer(&self, hooks: &[&str]) -> Result<()> {
        self.one_node(Attachment::Routed)?;
        self.dataplane().set_backend(Maps::Cilium, Some("{api}"))?;
        self.dataplane().attach_to_sockets(hooks)
    }

    /// The pods have netkit interfaces, whose programs translate and redirect.
    pub fn netkit_balancer(&self) -> Result<()> {
        self.netkit()?;
        for role in PODS {
            let link = format!("cali{}", role.name());
            self.dataplane().attach(self.node(), PLAIN, &link, Hook::NetkitPeer)?;
            let entry = PodEntry {
                link: self.index_of(&link)?,
                mac: [0; 6],
                delivery: Delivery::Egress,
                undoes_on_way: true,
            };
            self.dataplane().set_pod(&format!("{{{}}}", role.name()), entry)?;
        }
        self.dataplane().set_backend(Maps::Cilium, Some("{api}"))
    }

    /// The pods have netkit interfaces with no program, and the node routes.
    pub fn netkit(&self) -> Result<()> {
        self.add_backbone()?;
        self.add_node(Role::Node, Attachment::Routed)?;
        for role in PODS {
            let (name, pod) = (role.name(), self.host(role));
            // This `ip` knows no options for netkit, so the kernel names the other end.
            self.node().ip(&format!(
                "link add cali{name} type netkit
                link set nk0 netns {}
                link set cali{name} up
                route add {{{name}}} dev cali{name}",
                pod.path()
            ))?;
            pod.ip(&format!(
                "link set lo up
                link set nk0 name eth0 up
                addr add {{{name}}} dev eth0
                route add {{default}} dev eth0"
            ))?;
            self.serve(role)?;
        }
        Ok(())
    }

    pub fn register(&self, pod: Role, delivery: Delivery, undoes_on_way: bool) -> Result<()> {
        let link = self.index_of(&format!("cali{}", pod.name()))?;
        self.dataplane().set_pod(
            &format!("{{{}}}", pod.name()),
            PodEntry { link, mac: [0xee; 6], delivery, undoes_on_way },
        )
    }

    fn balancer(&self, program: &str, hook: Hook, delivery: Delivery, maps: Maps) -> Result<()> {
        self.one_node(Attachment::Routed)?;
        for role in PODS {
            self.host(role).ip(&format!(
                "link set eth0 address {POD_GATEWAY_MAC}
                neigh replace {{link_gateway}} lladdr {POD_GATEWAY_MAC} dev eth0"
            ))?;
            self.dataplane().attach(self.node(), program, &format!("cali{}", role.name()), hook)?;
            self.register(role, delivery, true)?;
        }
        self.dataplane().set_backend(maps, Some("{api}"))
    }

    /// Pins each map by a name, where only this test's viptrace finds it.
    fn pin_maps(&self, maps: &[(&str, &str)]) -> Result<()> {
        self.cover("/sys/fs/bpf", "bpf")?;
        maps.iter().try_for_each(|(map, name)| self.dataplane().pin(map, name))
    }

    fn index_of(&self, link: &str) -> Result<u32> {
        self.node().enter(|| Ok(if_nametoindex(link)?))
    }
}

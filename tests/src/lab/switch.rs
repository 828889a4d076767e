//! Nodes whose pods are on Open vSwitch, with flows that a CNI's agent might write.
//!
//! The tables are 0 for the port, 4 for the tunnel's known sources, 8 and 12 for services, 16 for policy and
//! 24 for egress. Port 1 is the tunnel, and port 2 the node's own.

use anyhow::Result;

use super::wiring::POD_GATEWAY_MAC;
use super::{Attachment, Lab, Role};
use crate::proxy::Rules;

const ZONE: u16 = 4242;

impl Role {
    pub(super) fn mac(self) -> String {
        format!("0a:72:00:00:01:0{}", self as u8)
    }

    fn port(self) -> u8 {
        10 + self as u8
    }
}

impl Lab {
    /// One node, whose Open vSwitch translates the shop to `{api}` as OVN-Kubernetes and Antrea do.
    pub fn switch(&self) -> Result<()> {
        self.load_modules("openvswitch vport-geneve")?;
        self.one_node(Attachment::Routed)?;
        self.add_switch(Role::Node, "geneve")?;
        self.translate_in_switch("{api}")
    }

    /// The same with the backend `{far}` behind Geneve.
    pub fn switch_with_geneve(&self) -> Result<()> {
        self.two_switches("geneve")?;
        self.translate_in_switch("{far}")
    }

    /// As in OpenShift's SDN, kube-proxy translates the shop to `{far}`, which is behind VXLAN.
    pub fn switch_with_proxy(&self) -> Result<()> {
        self.two_switches("vxlan")?;
        self.iptables("nat", "-A POSTROUTING -o sw0 -m conntrack --ctstate DNAT -j MASQUERADE")
    }

    /// Does what the agent of `role` does when the other node advertises `address`.
    pub fn set_switch_peer(&self, role: Role, address: &str) -> Result<()> {
        let pods = if role == Role::Node { "{peer_pods}" } else { "{node_pods}" };
        self.change_flows(
            role,
            &format!(
                "delete cookie=0xbeef/-1
                 add cookie=0xbeef,table=4,priority=90,{{of_tunnel}}_src={address},actions=goto_table:8
                 add cookie=0xbeef,table=24,priority=90,{{of_ip}},{{of_dst}}={pods},actions=\
                     set_field:9->tun_id,set_field:{address}->{{of_tunnel}}_dst,output:1"
            ),
        )
    }

    /// Changes the flows, as `ovs-ofctl add-flows` takes them, and puts that in force at once.
    pub fn change_flows(&self, role: Role, lines: &str) -> Result<()> {
        let (daemons, host) = (self.daemons(role), self.host(role));
        daemons.tool(host, "ovs-ofctl -O OpenFlow15 add-flows br-int -", lines)?;
        self.forget_cached_flows(role)
    }

    pub(super) fn forget_cached_flows(&self, role: Role) -> Result<()> {
        let daemons = self.daemons(role);
        let purge =
            format!("ovs-appctl -t {} revalidator/purge", daemons.control_socket()?.display());
        daemons.tool(self.host(role), &purge, "").map(drop)
    }

    fn two_switches(&self, tunnel: &str) -> Result<()> {
        self.load_modules(&format!("openvswitch vport-{tunnel}"))?;
        self.one_node(Attachment::Routed)?;
        self.add_node(Role::Peer, Attachment::Routed)?;
        self.add_pod(Role::Far, Attachment::Routed)?;
        if tunnel == "vxlan" {
            self.sync(Rules::to(&["{far}"]))?;
        }
        for (role, other) in [(Role::Node, "{peer}"), (Role::Peer, "{node}")] {
            self.add_switch(role, tunnel)?;
            self.set_switch_peer(role, other)?;
        }
        Ok(())
    }

    /// Starts the daemons, and moves the node's pods onto a bridge with no flows. `more` is for `ovs-vsctl`.
    pub(super) fn add_bridge(&self, role: Role, more: &str) -> Result<&'static [Role]> {
        let (daemons, host) = (self.daemons(role), self.host(role));
        daemons.start_database(host, "db.sock", "openvswitch/vswitch")?;
        daemons.start_vswitchd(host)?;
        let pods: &[Role] =
            if role == Role::Node { &[Role::Client, Role::Api] } else { &[Role::Far] };
        let mut command = format!(
            "ovs-vsctl --timeout=80 init -- add-br br-int -- set bridge br-int fail_mode=secure {more}"
        );
        for pod in pods {
            let (name, port) = (pod.name(), pod.port());
            self.host(*pod).ip(&format!(
                "link set eth0 address {}
                 neigh replace {{link_gateway}} lladdr {POD_GATEWAY_MAC} dev eth0",
                pod.mac()
            ))?;
            host.ip(&format!(
                "route del {{{name}}}\nlink set cali{name} address 0a:72:00:00:02:0{}",
                *pod as u8
            ))?;
            command += &format!(
                " -- add-port br-int cali{name} -- set interface cali{name} ofport_request={port} external_ids:iface-id=retail_{name}"
            );
        }
        daemons.tool(host, &command, "")?;
        Ok(pods)
    }

    fn add_switch(&self, role: Role, tunnel: &str) -> Result<()> {
        let ports = format!(
            "-- add-port br-int tunnel0 -- set interface tunnel0 type={tunnel} options:remote_ip=flow options:key=flow ofport_request=1 \
             -- add-port br-int sw0 -- set interface sw0 type=internal mac=\"{POD_GATEWAY_MAC}\" mtu_request=1400 ofport_request=2"
        );
        let (pods, name) = (self.add_bridge(role, &ports)?, role.name());
        self.host(role).ip(&format!(
            "link set sw0 up
             addr add {{{name}_bridge}} dev sw0
             neigh add {{link_gateway}} lladdr 0a:72:00:00:03:00 dev sw0
             route del blackhole {{{name}_pods}}
             route add {{cluster}} via {{link_gateway}} dev sw0 onlink"
        ))?;
        let mut flows = format!(
            "table=0,priority=90,in_port=1,actions=goto_table:4
             table=0,priority=10,{{of_ip}},actions=goto_table:8
             table=4,priority=0,actions=drop
             table=8,priority=0,actions=goto_table:16
             table=12,priority=0,actions=goto_table:16
             table=16,priority=0,actions=goto_table:24
             table=24,priority=1,{{of_ip}},actions=set_field:{POD_GATEWAY_MAC}->eth_dst,output:2"
        );
        for pod in pods {
            let (name, mac, port) = (pod.name(), pod.mac(), pod.port());
            flows += &format!(
                "\ntable=24,priority=95,{{of_ip}},{{of_dst}}={{{name}}},actions=set_field:{mac}->eth_dst,output:{port}"
            );
        }
        self.change_flows(role, &flows)
    }

    /// Has the bridge of [`Self::switch`] translate one more of the shop's ports, on both protocols.
    pub fn add_switch_service(&self, port: u16, backend: &str) -> Result<()> {
        let flow = |proto| {
            format!(
                "table=12,priority=90,{proto},ct_state=+trk+new,{{of_dst}}={{shop}},tp_dst={port},actions=\
                     ct(commit,zone={ZONE},nat(dst={backend}),table=16)\n"
            )
        };
        self.change_flows(Role::Node, &["tcp", "udp"].map(flow).concat())
    }

    /// As OVN does, it clears the packet's entry after NAT.
    fn translate_in_switch(&self, backend: &str) -> Result<()> {
        self.change_flows(
            Role::Node,
            &format!(
                "table=8,priority=90,{{of_ip}},actions=ct(zone={ZONE},nat,table=12)
                 table=12,priority=90,{{of_tcp}},ct_state=+trk+new,{{of_dst}}={{shop}},tp_dst=443,actions=\
                     ct(commit,zone={ZONE},nat(dst={backend}:8443),table=16)
                 table=16,priority=1,{{of_ip}},actions=ct_clear,goto_table:24"
            ),
        )
    }
}

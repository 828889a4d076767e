//! Lists the third-party BPF programs that are attached to interfaces and cgroups.
//!
//! XDP programs and `cls_bpf` filters come from rtnetlink. TCX, netkit and cgroup `sock_addr`
//! programs come from `BPF_PROG_QUERY`.

use std::{
    fs::{self, File},
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use netlink_packet_core::NLM_F_ACK;
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    link::{LinkAttribute, LinkXdp},
    tc::{TcFilterBpfOption, TcMessage, TcOption},
};
use tracer_model::{
    net::IfIndex,
    record::{BpfProgram, Hook, Link},
};

use crate::{
    cgroup,
    links::link_request,
    netlink::{Netlink, TcSide, attribute, filters, is_ingress_only, tc_options},
    netns::entries,
    probe::{AttachType, ProgramNames, attached_to_cgroup, attached_to_link},
};

const MAX_CGROUPS: usize = 10_000;
const SOCKET_HOOKS: [(AttachType, Hook); 6] = [
    (AttachType::BPF_CGROUP_INET4_CONNECT, Hook::Connect),
    (AttachType::BPF_CGROUP_INET6_CONNECT, Hook::Connect),
    (AttachType::BPF_CGROUP_UDP4_SENDMSG, Hook::Sendmsg),
    (AttachType::BPF_CGROUP_UDP6_SENDMSG, Hook::Sendmsg),
    (AttachType::BPF_CGROUP_UDP4_RECVMSG, Hook::Recvmsg),
    (AttachType::BPF_CGROUP_UDP6_RECVMSG, Hook::Recvmsg),
];

#[derive(Default)]
pub(crate) struct LinkAttachments {
    /// In the order that a packet meets them.
    pub programs: Vec<BpfProgram>,
    /// The tc hooks that also have filters other than BPF programs, which could have dropped a
    /// packet too.
    pub other_filters: Vec<Hook>,
}

#[derive(Default)]
pub(crate) struct AttachmentReader {
    netlink: Option<Netlink>,
    names: ProgramNames,
}

impl AttachmentReader {
    pub(crate) fn link(&mut self, link: &Link) -> io::Result<LinkAttachments> {
        let netlink = match &mut self.netlink {
            Some(netlink) => netlink,
            empty => empty.insert(Netlink::open()?),
        };
        let mut ids = xdp(netlink, link.index)?;
        let mut hooks = vec![
            (AttachType::BPF_TCX_INGRESS, Hook::TcxIngress),
            (AttachType::BPF_TCX_EGRESS, Hook::TcxEgress),
        ];
        if link.is_netkit {
            hooks.extend([
                (AttachType::BPF_NETKIT_PEER, Hook::NetkitPeer),
                (AttachType::BPF_NETKIT_PRIMARY, Hook::NetkitPrimary),
            ]);
        }
        for (kind, hook) in hooks {
            ids.extend(attached_to_link(link.index, kind).into_iter().map(|id| (hook, id)));
        }
        let mut other_filters = Vec::new();
        let ingress = filters(netlink, link.index, TcSide::Ingress)?;
        let mut egress = filters(netlink, link.index, TcSide::Egress)?;
        // Unlike `clsact`, the `ingress` qdisc has one filter block, and returns it for egress too.
        let first_two = ingress.first().zip(egress.first());
        let is_listed_twice =
            first_two.is_some_and(|(one, other)| one.attributes == other.attributes);
        if is_listed_twice && is_ingress_only(netlink, link.index)? {
            egress.clear();
        }
        for (hook, all) in [(Hook::TcIngress, ingress), (Hook::TcEgress, egress)] {
            for filter in &all {
                match program_of(filter) {
                    Some(id) => ids.push((hook, id)),
                    None => other_filters.push(hook),
                }
            }
        }
        ids.sort_by_key(|(hook, _)| *hook);
        let named = ids.into_iter().filter_map(|(hook, id)| self.names.program(id, hook));
        Ok(LinkAttachments { programs: named.collect(), other_filters })
    }

    /// The programs at the `sock_addr` hooks, by the path of their cgroup.
    pub(crate) fn cgroups(&mut self) -> Vec<(PathBuf, Vec<BpfProgram>)> {
        let Some(root) = cgroup::unified_root() else { return Vec::new() };
        let (mut found, mut unsearched) = (Vec::new(), vec![root.to_owned()]);
        for _ in 0..MAX_CGROUPS {
            let Some(path) = unsearched.pop() else { break };
            let Ok(cgroup) = File::open(&path) else { continue };
            let mut programs = Vec::new();
            for (kind, hook) in SOCKET_HOOKS {
                let ids = attached_to_cgroup(cgroup.as_fd(), kind).into_iter();
                programs.extend(ids.filter_map(|id| self.names.program(id, hook)));
            }
            if !programs.is_empty()
                && let Ok(below) = path.strip_prefix(root)
            {
                found.push((Path::new("/").join(below), programs));
            }
            let is_folder = |it: &PathBuf| fs::symlink_metadata(it).is_ok_and(|it| it.is_dir());
            unsearched.extend(entries(&path).filter(is_folder));
        }
        found.sort_by(|one, other| one.0.cmp(&other.0));
        found
    }
}

fn xdp(netlink: &mut Netlink, link: IfIndex) -> io::Result<Vec<(Hook, u32)>> {
    let mut ids = Vec::new();
    netlink.ask(link_request(link.get()), NLM_F_ACK, |reply| {
        let Message::NewLink(reply) = reply else { return };
        for attribute in reply.attributes {
            let LinkAttribute::Xdp(all) = attribute else { continue };
            ids.extend(all.into_iter().filter_map(|it| match it {
                LinkXdp::DrvProgId(id) | LinkXdp::HwProgId(id) => Some((Hook::Xdp, id)),
                LinkXdp::SkbProgId(id) => Some((Hook::XdpGeneric, id)),
                _ => None,
            }));
        }
    })?;
    Ok(ids)
}

fn program_of(filter: &TcMessage) -> Option<u32> {
    attribute!(tc_options(filter), TcOption::Bpf(TcFilterBpfOption::ProgId(id)) => *id)
}

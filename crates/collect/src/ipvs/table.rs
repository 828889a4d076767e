//! IPVS services, from generic netlink. The layout is that of `linux/ip_vs.h`.
//!
//! `/proc/net/ip_vs` will not do. Its `seq_next` counts the services of every network namespace and its
//! `seq_start` only the reader's, so it skips some wherever two namespaces use IPVS, as kind's nodes do.

use std::{io, path::Path};

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use rustc_hash::FxHashSet;
use tracer_model::{
    net::{Endpoint, Proto},
    record::{RealServer, VirtualService},
    ruleset::PacketScope,
};

use crate::netlink::{Attrs, AttrsBuilder, GenlFamily, ip_address, octets};

const CMD_GET_SERVICE: u8 = 4;
const CMD_GET_DEST: u8 = 8;
const CMD_ATTR_SERVICE: u16 = 1;
const CMD_ATTR_DEST: u16 = 2;
const SVC_ATTR_AF: u16 = 1;
const SVC_ATTR_PROTOCOL: u16 = 2;
const SVC_ATTR_ADDR: u16 = 3;
const SVC_ATTR_PORT: u16 = 4;
const SVC_ATTR_SCHED_NAME: u16 = 6;
const DEST_ATTR_ADDR: u16 = 1;
const DEST_ATTR_PORT: u16 = 2;
const DEST_ATTR_WEIGHT: u16 = 4;
const DEST_ATTR_ADDR_FAMILY: u16 = 11;

pub(super) struct IpvsClient(GenlFamily);

impl IpvsClient {
    /// Gives the default if `ip_vs` is not loaded, since asking for its family would load it.
    pub(super) fn read<T: Default>(read: impl FnOnce(&mut Self) -> io::Result<T>) -> T {
        if !Path::new("/proc/thread-self/net/ip_vs").exists() {
            return T::default();
        }
        let result = GenlFamily::open("IPVS", 1, 0).and_then(|family| read(&mut Self(family)));
        result
            .inspect_err(|error| log::warn!("cannot read the IPVS services: {error}"))
            .unwrap_or_default()
    }

    /// A service that is selected by fwmark has no address, and is left out.
    pub(super) fn addresses(&mut self) -> io::Result<FxHashSet<Endpoint>> {
        let mut addresses = FxHashSet::default();
        self.0.ask(CMD_GET_SERVICE, NLM_F_DUMP, &AttrsBuilder::default(), |reply| {
            addresses.extend(service_address(reply.nested(CMD_ATTR_SERVICE)));
        })?;
        Ok(addresses)
    }

    /// Those of the services at these addresses that exist.
    pub(super) fn services(
        &mut self,
        addresses: impl IntoIterator<Item = Endpoint>,
    ) -> io::Result<Vec<VirtualService>> {
        addresses.into_iter().filter_map(|address| self.service(address).transpose()).collect()
    }

    fn service(&mut self, address: Endpoint) -> io::Result<Option<VirtualService>> {
        let key = AttrsBuilder::default().bytes(CMD_ATTR_SERVICE, &service_key(address).0);
        let mut servers = Vec::new();
        self.0.ask(CMD_GET_DEST, NLM_F_DUMP, &key, |reply| {
            servers.extend(real_server(reply.nested(CMD_ATTR_DEST), address.proto));
        })?;
        // A deleted service dumps as one with no real servers, so its existence is asked for afterwards.
        let mut name = None;
        match self.0.ask(CMD_GET_SERVICE, NLM_F_ACK, &key, |reply| name = scheduler(reply)) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(None),
            Err(error) => Err(error),
            Ok(()) => Ok(name.map(|scheduler| VirtualService { address, scheduler, servers })),
        }
    }
}

/// One dump, where `virtual_services` also makes two requests for each service.
pub(crate) fn has_virtual_services() -> bool {
    !IpvsClient::read(IpvsClient::addresses).is_empty()
}

pub(crate) fn virtual_services() -> Vec<VirtualService> {
    IpvsClient::read(|ipvs| {
        let addresses = ipvs.addresses()?;
        ipvs.services(addresses)
    })
}

/// The services whose addresses are in the scope.
pub(crate) fn virtual_services_in(scope: &PacketScope) -> Vec<VirtualService> {
    IpvsClient::read(|ipvs| {
        let mut addresses = Vec::from_iter(ipvs.addresses()?);
        addresses
            .retain(|it| scope.addresses.contains(&it.address) && scope.ports.contains(&it.port));
        addresses.sort();
        ipvs.services(addresses)
    })
}

/// The attributes by which `ip_vs_genl_parse_service` finds a service.
fn service_key(service: Endpoint) -> AttrsBuilder {
    let family = if service.address.is_ipv6() { libc::AF_INET6 } else { libc::AF_INET };
    AttrsBuilder::default()
        .bytes(SVC_ATTR_AF, &(family as u16).to_ne_bytes())
        .bytes(SVC_ATTR_PROTOCOL, &u16::from(service.proto.0).to_ne_bytes())
        .bytes(SVC_ATTR_ADDR, &octets(service.address))
        .bytes(SVC_ATTR_PORT, &service.port.to_be_bytes())
}

fn service_address(service: Attrs<'_>) -> Option<Endpoint> {
    let proto = Proto(service.ne16(SVC_ATTR_PROTOCOL)?.try_into().ok()?);
    endpoint(service, [SVC_ATTR_AF, SVC_ATTR_ADDR, SVC_ATTR_PORT], proto)
}

fn scheduler(reply: Attrs<'_>) -> Option<String> {
    reply.nested(CMD_ATTR_SERVICE).text(SVC_ATTR_SCHED_NAME).map(Into::into)
}

fn real_server(dest: Attrs<'_>, proto: Proto) -> Option<RealServer> {
    Some(RealServer {
        address: endpoint(dest, [DEST_ATTR_ADDR_FAMILY, DEST_ATTR_ADDR, DEST_ATTR_PORT], proto)?,
        weight: dest.ne32(DEST_ATTR_WEIGHT)?,
    })
}

fn endpoint(attrs: Attrs<'_>, [family, address, port]: [u16; 3], proto: Proto) -> Option<Endpoint> {
    let address = ip_address(attrs.get(address)?, attrs.get(family)?)?;
    Some(Endpoint::new(address, attrs.be16(port)?, proto))
}

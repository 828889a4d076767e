//! IPVS services, from generic netlink. The layout is that of `ip_vs.h`.
//!
//! `/proc/net/ip_vs` will not do. Its `seq_next` counts the services of every network namespace and its
//! `seq_start` only the reader's, so it skips some wherever two namespaces use IPVS, as kind's nodes do.

use std::{ffi::CStr, io, net::IpAddr, path::Path};

use netlink_packet_core::{DefaultNla, Emitable};
use rustc_hash::FxHashSet;
use tracer_model::{
    net::{Endpoint, Proto},
    record::{RealServer, VirtualService},
};

use crate::netlink::{Family, attribute, field, ip_address, word};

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

pub(super) struct IpvsClient(Family);

impl IpvsClient {
    /// Gives the default if `ip_vs` is not loaded, since asking for its family would load it.
    pub(super) fn read<T: Default>(read: impl FnOnce(&Self) -> io::Result<T>) -> T {
        if !Path::new("/proc/thread-self/net/ip_vs").exists() {
            return T::default();
        }
        Family::open("IPVS", 1, 0).and_then(|family| read(&Self(family))).unwrap_or_else(|error| {
            log::warn!("cannot read the IPVS services: {error}");
            T::default()
        })
    }

    /// A service that goes by firewall mark has no address, and is left out.
    pub(super) fn addresses(&self) -> io::Result<FxHashSet<Endpoint>> {
        let mut addresses = FxHashSet::default();
        self.0.ask(CMD_GET_SERVICE, true, None, |reply| {
            addresses.extend(attribute(reply, CMD_ATTR_SERVICE).and_then(service_address));
        })?;
        Ok(addresses)
    }

    /// Those of the services at these addresses that exist.
    pub(super) fn services(
        &self,
        addresses: impl IntoIterator<Item = Endpoint>,
    ) -> io::Result<Vec<VirtualService>> {
        addresses.into_iter().filter_map(|address| self.service(address).transpose()).collect()
    }

    fn service(&self, address: Endpoint) -> io::Result<Option<VirtualService>> {
        let key = service_key(address);
        let argument = Some((CMD_ATTR_SERVICE, &key[..]));
        let mut servers = Vec::new();
        self.0.ask(CMD_GET_DEST, true, argument, |reply| {
            let dest = attribute(reply, CMD_ATTR_DEST);
            servers.extend(dest.and_then(|dest| real_server(dest, address.proto)));
        })?;
        // A deleted service dumps as one with no real servers, so its existence is asked for afterwards.
        let mut name = None;
        match self.0.ask(CMD_GET_SERVICE, false, argument, |reply| name = scheduler(reply)) {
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

pub fn virtual_services() -> Vec<VirtualService> {
    IpvsClient::read(|ipvs| ipvs.services(ipvs.addresses()?))
}

/// The attributes by which `ip_vs_genl_parse_service` finds a service.
fn service_key(service: Endpoint) -> Vec<u8> {
    let (family, address) = match service.address {
        IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
        IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
    };
    let attributes: &[_] = &[
        DefaultNla::new(SVC_ATTR_AF, (family as u16).to_ne_bytes().into()),
        DefaultNla::new(SVC_ATTR_PROTOCOL, u16::from(service.proto.0).to_ne_bytes().into()),
        DefaultNla::new(SVC_ATTR_ADDR, address),
        DefaultNla::new(SVC_ATTR_PORT, service.port.to_be_bytes().into()),
    ];
    let mut key = vec![0; attributes.buffer_len()];
    attributes.emit(&mut key);
    key
}

fn service_address(service: &[u8]) -> Option<Endpoint> {
    let proto = u16::from_ne_bytes(field(attribute(service, SVC_ATTR_PROTOCOL)?, 0)?);
    let proto = Proto(proto.try_into().ok()?);
    endpoint(service, [SVC_ATTR_AF, SVC_ATTR_ADDR, SVC_ATTR_PORT], proto)
}

fn scheduler(reply: &[u8]) -> Option<String> {
    let name = attribute(attribute(reply, CMD_ATTR_SERVICE)?, SVC_ATTR_SCHED_NAME)?;
    Some(CStr::from_bytes_until_nul(name).ok()?.to_string_lossy().into_owned())
}

fn real_server(dest: &[u8], proto: Proto) -> Option<RealServer> {
    Some(RealServer {
        address: endpoint(dest, [DEST_ATTR_ADDR_FAMILY, DEST_ATTR_ADDR, DEST_ATTR_PORT], proto)?,
        weight: word(attribute(dest, DEST_ATTR_WEIGHT)?, 0)?,
    })
}

fn endpoint(attributes: &[u8], kinds: [u16; 3], proto: Proto) -> Option<Endpoint> {
    let [family, address, port] = kinds.map(|kind| attribute(attributes, kind));
    let address = ip_address(address?, family?)?;
    Some(Endpoint::new(address, u16::from_be_bytes(field(port?, 0)?), proto))
}

//! IPsec's policies and states, from netlink. The layouts are those of `xfrm.h`.

use std::{io, net::IpAddr};

use ipnet::IpNet;
use netlink_packet_core::NLM_F_DUMP;
use netlink_sys::protocols::NETLINK_XFRM;
use tracer_model::{net::Tuple, record::IpsecTemplate};

use crate::netlink::{Attrs, NetlinkRequest, NetlinkSocket, field, ip_address, word};

const GET_STATES: u16 = 18;
const GET_POLICIES: u16 = 21;
const STATE_BYTES: usize = 224;
const POLICY_BYTES: usize = 168;
const TEMPLATE_BYTES: usize = 64;
const TEMPLATES: u16 = 5;
const MARK: u16 = 21;
const INTERFACE_ID: u16 = 31;
/// The attributes that hold a state's algorithms. Only whether there is one is read.
const ALGORITHMS: [u16; 4] = [1, 2, 18, 20];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    In,
    Out,
    Forward,
}

pub(super) struct Policy {
    pub side: Side,
    priority: u32,
    pub from: IpNet,
    pub to: IpNet,
    /// 0 for any.
    proto: u8,
    /// These three each have a value and a mask.
    sport: [u16; 2],
    dport: [u16; 2],
    mark: [u32; 2],
    /// It is for the packets of an xfrm device.
    has_interface: bool,
    pub blocks: bool,
    /// The first that is not optional. In transport mode its addresses are unspecified.
    pub template: Option<IpsecTemplate>,
}

pub(super) struct State {
    pub src: IpAddr,
    pub dst: IpAddr,
    pub spi: u32,
    pub reqid: u32,
    /// One without keys only stands for a negotiation that is under way.
    pub has_keys: bool,
    pub integrity_failures: u32,
}

#[derive(Default)]
pub(super) struct Tables {
    pub policies: Vec<Policy>,
    pub states: Vec<State>,
}

impl Tables {
    /// Opening the socket loads `xfrm_user`, so this is only for a kernel that has it.
    pub(super) fn read() -> io::Result<Self> {
        let (mut socket, mut tables) = (NetlinkSocket::open(NETLINK_XFRM)?, Self::default());
        let dump = |kind| NetlinkRequest { kind, flags: NLM_F_DUMP, payload: Vec::new() };
        socket.ask(dump(GET_POLICIES), |reply| tables.policies.extend(policy(reply)))?;
        socket.ask(dump(GET_STATES), |reply| tables.states.extend(state(reply)))?;
        Ok(tables)
    }

    /// The policy that decides a packet.
    pub(super) fn policy(
        &self,
        side: Side,
        tuple: Tuple,
        mark: u32,
        has_interface: bool,
    ) -> Option<&Policy> {
        let selects = |it: &&Policy| {
            (it.side, it.has_interface) == (side, has_interface)
                && it.from.contains(&tuple.src)
                && it.to.contains(&tuple.dst)
                && [0, tuple.proto.0].contains(&it.proto)
                && (tuple.sport ^ it.sport[0]) & it.sport[1] == 0
                && (tuple.dport ^ it.dport[0]) & it.dport[1] == 0
                && mark & it.mark[1] == it.mark[0]
        };
        self.policies.iter().filter(selects).min_by_key(|it| it.priority)
    }
}

fn address(bytes: &[u8], at: usize, family_at: usize) -> Option<IpAddr> {
    ip_address(bytes.get(at..)?, bytes.get(family_at..)?)
}

/// From a `struct xfrm_userpolicy_info`. A socket's own policies have other directions, and are left out.
fn policy(bytes: &[u8]) -> Option<Policy> {
    let (info, rest) = bytes.split_at_checked(POLICY_BYTES)?;
    let port = |at| field(info, at).map(u16::from_be_bytes);
    let mark = Attrs(rest).get(MARK).unwrap_or(&[0; 8]);
    let mut templates = Attrs(rest).get(TEMPLATES).unwrap_or_default().chunks_exact(TEMPLATE_BYTES);
    Some(Policy {
        side: *[Side::In, Side::Out, Side::Forward].get(usize::from(info[160]))?,
        priority: word(info, 152)?,
        from: IpNet::new(address(info, 16, 40)?, info[43]).ok()?,
        to: IpNet::new(address(info, 0, 40)?, info[42]).ok()?,
        proto: info[44],
        sport: [port(36)?, port(38)?],
        dport: [port(32)?, port(34)?],
        mark: [word(mark, 0)?, word(mark, 4)?],
        has_interface: Attrs(rest).get(INTERFACE_ID).is_some(),
        blocks: info[161] != 0,
        template: templates.find_map(template),
    })
}

/// From a `struct xfrm_user_tmpl`, unless that is optional.
fn template(bytes: &[u8]) -> Option<IpsecTemplate> {
    let template = IpsecTemplate {
        src: address(bytes, 28, 24)?,
        dst: address(bytes, 0, 24)?,
        reqid: word(bytes, 44)?,
    };
    Some(template).filter(|_| bytes[50] == 0)
}

/// From a `struct xfrm_usersa_info`.
fn state(bytes: &[u8]) -> Option<State> {
    let (info, rest) = bytes.split_at_checked(STATE_BYTES)?;
    Some(State {
        src: address(info, 80, 212)?,
        dst: address(info, 56, 212)?,
        spi: u32::from_be_bytes(field(info, 72)?),
        reqid: word(info, 208)?,
        has_keys: Attrs(rest).iter().any(|(kind, _)| ALGORITHMS.contains(&kind)),
        integrity_failures: word(info, 200)?,
    })
}

//! Packets that an ordinary socket does not send.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, bail};
use etherparse::{Ipv4Slice, PacketBuilder, TcpHeader, VlanId};
use nix::ifaddrs::getifaddrs;
use nix::libc;
use nix::sys::socket::{LinkAddr, MsgFlags, sendto};
use socket2::{Domain, Protocol, Socket, Type};

use super::client::{self, echo_on};
use crate::lab::{Family, Host, Lab, Role};

/// A UDP echo whose request carries IPv4 options, or an IPv6 destination options header.
pub fn echo_with_options(lab: &Lab, to: &str) -> Result<()> {
    let four_no_ops: &[u8] = &[1; 4];
    let padded_header: &[u8] = &[0, 0, 1, 4, 0, 0, 0, 0];
    let (level, name, value) = lab.family.pick(
        (libc::IPPROTO_IP, libc::IP_OPTIONS, four_no_ops),
        (libc::IPPROTO_IPV6, libc::IPV6_DSTOPTS, padded_header),
    );
    let socket = lab.client().datagrams(to)?;
    // SAFETY: the descriptor is open, and the pointer and the length describe one live slice.
    let status = unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), value.len() as _)
    };
    nix::errno::Errno::result(status)?;
    echo_on(&socket, 40)
}

/// A connection to the shop in which the backend sends one segment far beyond the window.
pub fn fetch_with_wild_segment(lab: &Lab) -> Result<()> {
    let overheard = lab.client().socket(Type::RAW, Some(Protocol::TCP))?;
    let mut connection = lab.client().connect("{shop}:443")?;
    connection.exchange(10)?;
    let mut header = loop {
        let segment = receive(&overheard, lab.family)?;
        let (header, payload) = TcpHeader::from_slice(&segment)?;
        if !payload.is_empty() {
            break header;
        }
    };
    header.source_port = 8443;
    header.sequence_number = header.sequence_number.wrapping_add(500_000_000);
    let payload = b"wild";
    send_segment(lab, Role::Api, ["{api}", "{client}"], header, payload)?;
    while !receive(&overheard, lab.family)?.ends_with(payload) {}
    connection.exchange(10)?;
    connection.close()
}

/// One empty TCP segment from the client's `port` to the backend, with the flags that `set` sets.
pub fn segment(lab: &Lab, port: u16, set: fn(&mut TcpHeader)) -> Result<()> {
    let mut header = TcpHeader::new(port, 8443, 1000, 4096);
    set(&mut header);
    send_segment(lab, Role::Client, ["{client}", "{api}"], header, &[])
}

fn send_segment(
    lab: &Lab,
    sender: Role,
    [from, to]: [&str; 2],
    mut header: TcpHeader,
    payload: &[u8],
) -> Result<()> {
    let to = lab.family.address(to)?;
    header.checksum = match (lab.family.address(from)?, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            header.calc_checksum_ipv4_raw(from.octets(), to.octets(), payload)?
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            header.calc_checksum_ipv6_raw(from.octets(), to.octets(), payload)?
        }
        _ => bail!("a lab has one family"),
    };
    let socket = lab.from(sender).socket(Type::RAW, Some(Protocol::TCP))?;
    socket.send_to(&[&header.to_bytes()[..], payload].concat(), &SocketAddr::new(to, 0).into())?;
    Ok(())
}

/// An SCTP INIT from port 2905 to `{shop}:3868`, and the INIT-ACK from `{api}`.
///
/// Raw sockets stand in for an SCTP stack, and send no checksum.
pub fn sctp_handshake(lab: &Lab) -> Result<()> {
    const TAG: u32 = 0x5c79;
    let packet = |ports: [u16; 2], verification: u32, chunk: u32| -> Vec<u8> {
        let (checksum, length, window, one_stream_each_way, first_tsn) = (0, 20, 65535, 0x10001, 1);
        let init = [chunk << 24 | length, TAG, window, one_stream_each_way, first_tsn];
        let words = [verification, checksum].into_iter().chain(init).flat_map(u32::to_be_bytes);
        ports.into_iter().flat_map(u16::to_be_bytes).chain(words).collect()
    };
    let client = lab.client().socket(Type::RAW, Some(Protocol::SCTP))?;
    let backend = lab.from(Role::Api).socket(Type::RAW, Some(Protocol::SCTP))?;
    client.send_to(&packet([2905, 3868], 0, 1), &lab.family.socket_address("{shop}:0")?.into())?;
    receive(&backend, lab.family)?;
    let back = lab.family.socket_address("{client}:0")?;
    backend.send_to(&packet([3868, 2905], TAG, 2), &back.into())?;
    receive(&client, lab.family).map(drop)
}

/// One datagram from `{client}:4100` to `{api}:5514`, in a frame tagged for VLAN 310.
pub fn tagged_datagram(lab: &Lab) -> Result<()> {
    let (IpAddr::V4(from), IpAddr::V4(to)) =
        (lab.family.address("{client}")?, lab.family.address("{api}")?)
    else {
        bail!("the tagged frame is IPv4");
    };
    let client = lab.host(Role::Client);
    let link = pod_link(client)?;
    let mac = |link: LinkAddr| link.addr().context("a link without an address");
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(mac(link)?, mac(pod_link(lab.host(Role::Api))?)?)
        .single_vlan(VlanId::try_new(310)?)
        .ipv4(from.octets(), to.octets(), 64)
        .udp(4100, 5514)
        .write(&mut frame, b"tagged")?;
    let socket = client.enter(|| Ok(Socket::new(Domain::PACKET, Type::RAW, None)?))?;
    sendto(socket.as_raw_fd(), &frame, &link, MsgFlags::empty())?;
    Ok(())
}

fn pod_link(pod: &Host) -> Result<LinkAddr> {
    pod.enter(|| {
        let mut entries = getifaddrs()?.filter(|entry| entry.interface_name == "eth0");
        entries.find_map(|entry| entry.address?.as_link_addr().copied()).context("no eth0")
    })
}

/// The next packet of a raw socket, from its transport header on.
fn receive(socket: &Socket, family: Family) -> Result<Vec<u8>> {
    let mut buffer = [0; 2048];
    let length = client::receive(socket, &mut buffer)?;
    Ok(match family {
        Family::V4 => Ipv4Slice::from_slice(&buffer[..length])?.payload().payload.to_vec(),
        Family::V6 => buffer[..length].to_vec(),
    })
}

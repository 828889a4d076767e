//! What healthy clients do that looks like a fault on the wire.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use nix::libc;
use socket2::{Protocol, SockRef, Type};

use super::client::{echo_on, receive};
use crate::lab::{Lab, Role};

/// A download whose reader shrinks its buffer and then stops reading for a while.
pub fn pause_a_download(lab: &Lab) -> Result<()> {
    const BYTES: usize = 400_000;
    let address = lab.family.socket_address("{api}:8600")?;
    let listener = lab.host(Role::Api).enter(|| Ok(TcpListener::bind(address)?))?;
    let mut client = lab.host(Role::Client).enter(|| Ok(TcpStream::connect(address)?))?;
    SockRef::from(&client).set_recv_buffer_size(4096)?;
    let (mut server, _) = listener.accept()?;
    thread::spawn(move || server.write_all(&vec![b'd'; BYTES]));
    thread::sleep(Duration::from_millis(3500));
    ensure!(receive(&client, &mut [0; 4096])? > 0, "nothing was downloaded");
    SockRef::from(&client).set_linger(Some(Duration::ZERO))?;
    Ok(client.read_exact(&mut [0])?)
}

/// Three probes for each of three hops, each to a port where nothing listens.
pub fn traceroute(lab: &Lab) -> Result<()> {
    let socket = lab.client().socket(Type::DGRAM, None)?;
    for probe in 0..9 {
        socket.set_ttl_v4(1 + u32::from(probe) / 3)?;
        let to = SocketAddr::new(lab.family.address("{outsider}")?, 33434 + probe);
        socket.send_to(&[0; 32], &to.into())?;
    }
    Ok(())
}

pub fn broadcast(lab: &Lab) -> Result<()> {
    let socket = lab.client().socket(Type::DGRAM, None)?;
    socket.set_broadcast(true)?;
    socket.send_to(b"anyone?", &lab.family.socket_address("255.255.255.255:5000")?.into())?;
    Ok(())
}

/// The outsider's first datagram is too big for the pod's interface, and it sends the next in fragments.
pub fn discover_the_path_mtu(lab: &Lab) -> Result<()> {
    let socket = lab.from(Role::Outsider).datagrams("{api}:7007")?;
    match echo_on(&socket, 1460).map_err(|error| error.downcast::<io::Error>()) {
        Err(Ok(error)) if error.raw_os_error() == Some(libc::EMSGSIZE) => echo_on(&socket, 1460),
        other => bail!("the first datagram was not refused: {other:?}"),
    }
}

/// One SCTP message of many chunks, which the backend receives whole.
pub fn send_a_long_sctp_message(lab: &Lab) -> Result<()> {
    const BYTES: usize = 20_000;
    let sctp = Some(Protocol::from(libc::IPPROTO_SCTP));
    let address = lab.family.socket_address("{api}:3868")?.into();
    let listener = lab.from(Role::Api).socket(Type::STREAM, sctp)?;
    listener.bind(&address)?;
    listener.listen(1)?;
    let mut client = lab.client().socket(Type::STREAM, sctp)?;
    client.connect(&address)?;
    let (mut server, _) = listener.accept()?;
    client.write_all(&[b's'; BYTES])?;
    server.read_exact(&mut [0; BYTES])?;
    match client.shutdown(Shutdown::Both) {
        Err(error) if error.kind() != ErrorKind::NotConnected => Err(error.into()),
        _ => Ok(()),
    }
}

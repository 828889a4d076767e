//! Generic netlink, where each family's message type is looked up by name.

use std::io;

use netlink_packet_core::NLM_F_ACK;
use netlink_sys::protocols::NETLINK_GENERIC;
use tracer_netfilter::attrs::{Attrs, AttrsBuilder};

use super::socket::{NetlinkRequest, NetlinkSocket};

/// `struct genlmsghdr`
const GENERIC_HEADER_BYTES: usize = 4;

pub(crate) struct GenlFamily {
    socket: NetlinkSocket,
    id: u16,
    version: u8,
    /// The size of the family's own header, which is all zeros in a request.
    own_header: usize,
}

impl GenlFamily {
    /// `CTRL_CMD_GETFAMILY` loads the family's module, so call this only for a family that is known to be in use.
    pub(crate) fn open(name: &str, version: u8, own_header: usize) -> io::Result<Self> {
        let socket = NetlinkSocket::open(NETLINK_GENERIC)?;
        let mut control = Self { socket, id: libc::GENL_ID_CTRL as u16, version: 1, own_header: 0 };
        let name = AttrsBuilder::default().text(libc::CTRL_ATTR_FAMILY_NAME as u16, name);
        let mut id = None;
        control.ask(libc::CTRL_CMD_GETFAMILY as u8, NLM_F_ACK, &name, |reply| {
            id = reply.ne16(libc::CTRL_ATTR_FAMILY_ID as u16);
        })?;
        Ok(Self { id: id.ok_or(io::ErrorKind::NotFound)?, version, own_header, ..control })
    }

    /// Passes the attributes of each reply to `each`. `flags` is `NLM_F_DUMP` or `NLM_F_ACK`.
    pub(crate) fn ask(
        &mut self,
        command: u8,
        flags: u16,
        attrs: &AttrsBuilder,
        mut each: impl FnMut(Attrs<'_>),
    ) -> io::Result<()> {
        let headers = GENERIC_HEADER_BYTES + self.own_header;
        let mut payload = vec![command, self.version];
        payload.resize(headers, 0);
        payload.extend(&attrs.0);
        self.socket.ask(NetlinkRequest { kind: self.id, flags, payload }, |reply| {
            each(Attrs(reply.get(headers..).unwrap_or_default()))
        })
    }
}

#[cfg(test)]
mod tests {
    use netlink_packet_core::NLM_F_DUMP;

    use super::*;

    /// Every kernel has the controller's own family, and anybody may ask it.
    #[test]
    fn a_socket_serves_a_dump_after_an_error() {
        let (get, no_attrs) = (libc::CTRL_CMD_GETFAMILY as u8, AttrsBuilder::default());
        let mut control = GenlFamily::open("nlctrl", 1, 0).unwrap();
        let refused = control.ask(get, NLM_F_ACK, &no_attrs, |_| {}).unwrap_err();
        assert_eq!(refused.raw_os_error(), Some(libc::EINVAL));
        let mut names = Vec::new();
        let each = |family: Attrs<'_>| {
            names.extend(family.text(libc::CTRL_ATTR_FAMILY_NAME as u16).map(String::from));
        };
        control.ask(get, NLM_F_DUMP, &no_attrs, each).unwrap();
        assert!(names.iter().any(|name| name == "nlctrl"), "{names:?}");
    }
}

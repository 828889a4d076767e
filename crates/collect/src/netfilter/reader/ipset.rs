//! Fetches the ipsets that rules refer to. Such a rule keeps the ip_set module loaded, so asking loads nothing.

use std::collections::BTreeSet;
use std::io;

use tracer_netfilter::{Ipsets, decode::IpsetBuilder};

use super::{error::RulesetError, interval::ReadInterval};
use crate::netlink::{AttrsBuilder, Nfnetlink, nfnetlink_request};

/// The oldest version of the protocol, which every kernel accepts.
pub(super) const PROTOCOL: u8 = 6;
const LIST: i32 = 7;
const ATTR_PROTOCOL: u16 = 1;
const ATTR_NAME: u16 = 2;

#[derive(Default)]
pub(super) struct IpsetReader {
    wanted: BTreeSet<String>,
    socket: Option<Nfnetlink>,
    interval: ReadInterval,
}

impl IpsetReader {
    pub(super) fn want(&mut self, names: BTreeSet<String>) {
        if names != self.wanted {
            (self.wanted, self.interval) = (names, ReadInterval::default());
        }
    }

    /// The wanted sets with their members, or `None` if it is too soon to read them again.
    pub(super) fn poll(&mut self) -> Result<Option<Ipsets>, RulesetError> {
        let sets = self.interval.is_due().then(|| self.read()).transpose();
        sets.map_err(RulesetError::while_trying("read ipsets"))
    }

    fn read(&mut self) -> io::Result<Ipsets> {
        /// A request costs about as much as this many bytes of an answer.
        const REQUEST_BYTES: usize = 2048;
        let (mut sets, mut bytes) = (Ipsets::new(), 0);
        for name in &self.wanted {
            // After an error the socket is dropped, with any dump that is under way.
            let mut socket = self.socket.take().map_or_else(Nfnetlink::open, Ok)?;
            let attrs =
                AttrsBuilder::default().bytes(ATTR_PROTOCOL, &[PROTOCOL]).text(ATTR_NAME, name);
            let request =
                nfnetlink_request(libc::NFNL_SUBSYS_IPSET, LIST, libc::NLM_F_DUMP, 0, attrs);
            let mut set = IpsetBuilder::default();
            let listed = socket.ask(request, |_, message| {
                bytes += REQUEST_BYTES + message.0.len();
                set.add(message);
            });
            match listed {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                result => result?,
            }
            sets.insert(name.clone(), set.finish());
            self.socket = Some(socket);
        }
        self.interval.note_read(bytes);
        Ok(sets)
    }
}

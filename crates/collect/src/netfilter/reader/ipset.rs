//! Fetches the ipsets that rules refer to. Such a rule holds ip_set loaded.

use std::collections::BTreeSet;
use std::io;

use super::netlink::{Netlink, Request};
use super::{Error, Pace};
use crate::attrs::AttrsBuilder;
use crate::decode::ipset::IpsetBuilder;
use crate::model::Ipsets;

/// The oldest version of the protocol, which every kernel accepts.
pub(super) const PROTOCOL: u8 = 6;
const LIST: i32 = 7;
const ATTR_PROTOCOL: u16 = 1;
const ATTR_NAME: u16 = 2;

#[derive(Default)]
pub(crate) struct IpsetReader {
    pub sets: Ipsets,
    wanted: BTreeSet<String>,
    link: Option<Netlink>,
    pace: Pace,
}

impl IpsetReader {
    pub(crate) fn want(&mut self, names: BTreeSet<String>) {
        if names != self.wanted {
            (self.wanted, self.pace) = (names, Pace::default());
        }
    }

    /// Whether any member changed.
    pub(crate) fn refresh(&mut self) -> Result<bool, Error> {
        if !self.pace.due() {
            return Ok(false);
        }
        let sets = self.read().map_err(Error::while_trying("read ipsets"))?;
        let changed = sets != self.sets;
        self.sets = sets;
        Ok(changed)
    }

    fn read(&mut self) -> io::Result<Ipsets> {
        /// A request costs about as much as this many bytes of an answer.
        const REQUEST_BYTES: usize = 2048;
        let (mut sets, mut bytes) = (Ipsets::new(), 0);
        for name in &self.wanted {
            // After an error the socket is dropped, with any dump that is under way.
            let mut link = self.link.take().map_or_else(Netlink::open, Ok)?;
            let request = Request {
                subsystem: libc::NFNL_SUBSYS_IPSET,
                command: LIST,
                flags: libc::NLM_F_DUMP,
                family: 0,
                attrs: AttrsBuilder::default()
                    .bytes(ATTR_PROTOCOL, &[PROTOCOL])
                    .text(ATTR_NAME, name),
            };
            let mut set = IpsetBuilder::default();
            let listed = link.ask(&request, |_, message| {
                bytes += REQUEST_BYTES + message.0.len();
                set.add(message);
            });
            match listed {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                result => result?,
            }
            sets.insert(name.clone(), set.finish());
            self.link = Some(link);
        }
        self.pace.spend(bytes);
        Ok(sets)
    }
}

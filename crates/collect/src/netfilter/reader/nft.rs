//! Fetches nftables tables and counters.

use std::io;

use tracer_model::rule::Family;

use super::{
    Error, module,
    netlink::{Netlink, Request},
};
use crate::{
    attrs::{Attrs, AttrsBuilder},
    decode::{
        nft::{TableBuilder, policy_packets, rule_packets},
        nft_attr as attr,
        xt::Extensions,
    },
    model::{ChainId, Handle, NfTable},
};

/// How often to start again when the ruleset changes under a read.
const ATTEMPTS: usize = 3;

/// The kernel's count of transactions.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Commit(u32);

#[derive(Default)]
pub(crate) struct NftReader {
    link: Option<Netlink>,
    /// Where the last read began.
    seen: Option<Commit>,
    /// If set, only these chains have their rules read, and no inline set its elements.
    pub only_chains: Option<&'static [&'static str]>,
}

pub(super) fn request(command: i32, flags: i32, family: u8, attrs: AttrsBuilder) -> Request {
    Request { subsystem: libc::NFNL_SUBSYS_NFTABLES, command, flags, family, attrs }
}

impl NftReader {
    /// Whether there has been a transaction since the last read.
    pub(crate) fn changed(&mut self) -> Result<bool, Error> {
        let now = self.commit().map_err(Error::while_trying("read nftables rules"))?;
        Ok(now != self.seen)
    }

    /// `None` if there is no nf_tables.
    fn commit(&mut self) -> io::Result<Option<Commit>> {
        if self.link.is_none() && module::nftables_safe_to_ask() {
            self.link = match Netlink::open() {
                Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => None,
                link => Some(link?),
            };
        }
        let Some(link) = &mut self.link else { return Ok(None) };
        let mut commit = None;
        let ask = request(libc::NFT_MSG_GETGEN, libc::NLM_F_ACK, 0, AttrsBuilder::default());
        match link.ask(&ask, |_, attrs| commit = attrs.be32(attr::GENERATION_ID).map(Commit)) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(None),
            result => result.map(|()| commit),
        }
    }

    /// If the ruleset never holds still, gives the last attempt, and stays `changed`.
    /// What cannot have changed is taken from `old`.
    pub(crate) fn read(
        &mut self,
        old: &[NfTable],
        extensions: &mut Extensions<'_>,
    ) -> Result<Vec<NfTable>, Error> {
        let result = self.attempts(old, extensions);
        if result.is_err() {
            // A dump may be under way on the socket, and would refuse the next one.
            *self = Self::default();
        }
        result.map_err(Error::while_trying("read nftables rules"))
    }

    fn attempts(
        &mut self,
        old: &[NfTable],
        extensions: &mut Extensions<'_>,
    ) -> io::Result<Vec<NfTable>> {
        let mut tables = Vec::new();
        for _ in 0..ATTEMPTS {
            tables.clear();
            self.seen = self.commit()?;
            let (Some(link), Some(_)) = (&mut self.link, self.seen) else { break };
            tables = read_tables(link, self.only_chains, old, extensions)?;
            if self.commit()? == self.seen {
                break;
            }
        }
        Ok(tables)
    }

    /// The counter of a rule, or of the chain's policy. `None` if the ruleset has changed.
    pub(crate) fn packets(
        &mut self,
        table: &NfTable,
        chain: ChainId,
        rule: Option<Handle>,
    ) -> Option<u64> {
        let attrs = AttrsBuilder::default().text(attr::TABLE, &table.name);
        let chain = &table[chain].name;
        let (command, attrs, count): (_, _, fn(Attrs<'_>) -> _) = match rule {
            Some(Handle(handle)) => {
                let attrs = attrs
                    .text(attr::RULE_CHAIN, chain)
                    .bytes(attr::RULE_HANDLE, &handle.to_be_bytes());
                (libc::NFT_MSG_GETRULE, attrs, rule_packets)
            }
            None => (libc::NFT_MSG_GETCHAIN, attrs.text(attr::CHAIN_NAME, chain), policy_packets),
        };
        let mut packets = None;
        let ask = request(command, libc::NLM_F_ACK, table.family.nfproto(), attrs);
        self.link.as_mut()?.ask(&ask, |_, attrs| packets = count(attrs)).ok()?;
        packets.filter(|_| matches!(self.changed(), Ok(false)))
    }
}

/// What has just been deleted has nothing to list.
fn dump(
    link: &mut Netlink,
    command: i32,
    family: u8,
    attrs: AttrsBuilder,
    each: impl FnMut(u8, Attrs<'_>),
) -> io::Result<()> {
    match link.ask(&request(command, libc::NLM_F_DUMP, family, attrs), each) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

fn read_tables(
    link: &mut Netlink,
    only_chains: Option<&[&str]>,
    old: &[NfTable],
    extensions: &mut Extensions<'_>,
) -> io::Result<Vec<NfTable>> {
    let mut tables: Vec<TableBuilder> = Vec::new();
    dump(link, libc::NFT_MSG_GETTABLE, 0, AttrsBuilder::default(), |family, table| {
        tables.extend(
            Family::from_nfproto(family).and_then(|family| TableBuilder::new(family, table)),
        );
    })?;
    // A dump of chains cannot be limited to one table.
    dump(link, libc::NFT_MSG_GETCHAIN, 0, AttrsBuilder::default(), |family, chain| {
        let name = chain.text(attr::TABLE).unwrap_or_default();
        if let Some(table) =
            tables.iter_mut().find(|t| t.family().nfproto() == family && t.name() == name)
        {
            table.add_chain(chain);
        }
    })?;
    tables.into_iter().map(|table| read_table(link, table, only_chains, old, extensions)).collect()
}

fn read_table(
    link: &mut Netlink,
    mut table: TableBuilder,
    only_chains: Option<&[&str]>,
    old: &[NfTable],
    extensions: &mut Extensions<'_>,
) -> io::Result<NfTable> {
    let (family, name) = (table.family().nfproto(), table.name().to_owned());
    let within = || AttrsBuilder::default().text(attr::TABLE, &name);
    table.end_chains();
    dump(link, libc::NFT_MSG_GETSET, family, within(), |_, set| table.add_set(set))?;
    let old = old.iter().find(|old| old.family == table.family() && old.name == name);
    table.fill_sets(old, |set, each| {
        if set.anonymous && only_chains.is_some() {
            return Ok(());
        }
        let attrs = || within().text(attr::SET_NAME, &set.name);
        match set.numbered.and_then(|size| numbered_elements(link, family, attrs(), size)) {
            Some(messages) => {
                messages.iter().for_each(|message| each(Attrs(message)));
                Ok(())
            }
            None => {
                dump(link, libc::NFT_MSG_GETSETELEM, family, attrs(), |_, message| each(message))
            }
        }
    })?;
    // The kernel resumes a dump by counting rules from the start, so one of a whole table is quadratic.
    for chain in table.chain_ids() {
        if only_chains.is_some_and(|names| !names.contains(&table.chain_name(chain))) {
            continue;
        }
        let attrs = within().text(attr::RULE_CHAIN, table.chain_name(chain));
        dump(link, libc::NFT_MSG_GETRULE, family, attrs, |_, rule| {
            table.add_rule(chain, rule, extensions)
        })?;
    }
    Ok(table.finish())
}

/// Asks a map for the keys from zero up, which walks the kernel's list of sets once where a dump
/// walks it three times. `None` unless those keys are all that it has room for.
fn numbered_elements(
    link: &mut Netlink,
    family: u8,
    set: AttrsBuilder,
    size: u32,
) -> Option<Vec<Vec<u8>>> {
    /// The answers are queued all at once, and must fit the socket's buffer.
    const MAX_SIZE: u32 = 16;
    const CATCH_ALL: u32 = 2;
    let new = AttrsBuilder::default;
    let key =
        |n: u32| new().nested(attr::ELEMENT_KEY, new().bytes(attr::DATA_VALUE, &n.to_ne_bytes()));
    let keys = (size <= MAX_SIZE)
        .then_some(0..size)?
        .map(key)
        .chain([new().be32(attr::ELEMENT_FLAGS, CATCH_ALL)]);
    let keys = keys.fold(new(), |list, key| list.nested(attr::LIST_ITEM, key));
    let ask = request(
        libc::NFT_MSG_GETSETELEM,
        libc::NLM_F_ACK,
        family,
        set.nested(attr::SET_ELEMENTS, keys),
    );
    let mut messages = Vec::new();
    // The kernel stops with an error at the first key that is absent, most often the catch-all.
    let _ = link.ask(&ask, |_, message| messages.push(message.0.to_vec()));
    (messages.len() >= size as usize).then_some(messages)
}

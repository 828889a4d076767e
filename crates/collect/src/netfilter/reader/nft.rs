//! Fetches nftables tables and counters.

use std::io;

use tracer_model::rule::Family;
use tracer_netfilter::{
    Counter, NfTable,
    decode::{Extensions, TableBuilder, nft_attr as attr, policy_packets, rule_packets},
};

use super::{error::RulesetError, module};
use crate::netlink::{Attrs, AttrsBuilder, NetlinkRequest, Nfnetlink, nfnetlink_request};

/// How often to start again when the ruleset changes under a read.
const ATTEMPTS: usize = 3;

/// The kernel's count of transactions, from `NFT_MSG_GETGEN`.
#[derive(Clone, Copy, PartialEq, Eq)]
struct NftGeneration(u32);

#[derive(Default)]
pub(super) struct NftReader {
    socket: Option<Nfnetlink>,
    /// The generation when the last read began.
    seen: Option<NftGeneration>,
    /// If set, only these chains have their rules read, and no inline set its elements.
    pub only_chains: Option<&'static [&'static str]>,
}

pub(super) fn request(command: i32, flags: i32, family: u8, attrs: AttrsBuilder) -> NetlinkRequest {
    nfnetlink_request(libc::NFNL_SUBSYS_NFTABLES, command, flags, family, attrs)
}

impl NftReader {
    /// Whether there has been a transaction since the last read.
    pub(super) fn changed(&mut self) -> Result<bool, RulesetError> {
        let now = self.generation().map_err(RulesetError::while_trying("read nftables rules"))?;
        Ok(now != self.seen)
    }

    /// `None` if there is no nf_tables.
    fn generation(&mut self) -> io::Result<Option<NftGeneration>> {
        if self.socket.is_none() && module::nftables_safe_to_ask() {
            self.socket = match Nfnetlink::open() {
                Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => None,
                socket => Some(socket?),
            };
        }
        let Some(socket) = &mut self.socket else { return Ok(None) };
        let mut generation = None;
        let ask = request(libc::NFT_MSG_GETGEN, libc::NLM_F_ACK, 0, AttrsBuilder::default());
        match socket
            .ask(ask, |_, attrs| generation = attrs.be32(attr::GENERATION_ID).map(NftGeneration))
        {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(None),
            result => result.map(|()| generation),
        }
    }

    /// If the ruleset changes during every attempt, gives the last one, and `changed` stays true.
    /// What cannot have changed is taken from `old`.
    pub(super) fn read(
        &mut self,
        old: &[NfTable],
        extensions: &mut Extensions<'_>,
    ) -> Result<Vec<NfTable>, RulesetError> {
        let result = self.attempts(old, extensions);
        if result.is_err() {
            // A dump may be under way on the socket, and would refuse the next one.
            *self = Self::default();
        }
        result.map_err(RulesetError::while_trying("read nftables rules"))
    }

    fn attempts(
        &mut self,
        old: &[NfTable],
        extensions: &mut Extensions<'_>,
    ) -> io::Result<Vec<NfTable>> {
        let mut tables = Vec::new();
        for _ in 0..ATTEMPTS {
            tables.clear();
            self.seen = self.generation()?;
            let (Some(socket), Some(_)) = (&mut self.socket, self.seen) else { break };
            tables = read_tables(socket, self.only_chains, old, extensions)?;
            if self.generation()? == self.seen {
                break;
            }
        }
        Ok(tables)
    }

    /// The counter of a rule, or of the chain's policy. `None` if the ruleset has changed.
    pub(super) fn packets(&mut self, counter: &Counter<'_>) -> Option<u64> {
        let Counter { table, chain, handle, .. } = counter;
        let attrs = AttrsBuilder::default().text(attr::TABLE, &table.name);
        let (command, attrs, count): (_, _, fn(Attrs<'_>) -> _) = if counter.is_policy {
            (libc::NFT_MSG_GETCHAIN, attrs.text(attr::CHAIN_NAME, chain), policy_packets)
        } else {
            let attrs = attrs
                .text(attr::RULE_CHAIN, chain)
                .bytes(attr::RULE_HANDLE, &handle.0.to_be_bytes());
            (libc::NFT_MSG_GETRULE, attrs, rule_packets)
        };
        let mut packets = None;
        let ask = request(command, libc::NLM_F_ACK, table.family.nfproto(), attrs);
        self.socket.as_mut()?.ask(ask, |_, attrs| packets = count(attrs)).ok()?;
        packets.filter(|_| matches!(self.changed(), Ok(false)))
    }
}

/// `ENOENT` means that the table, chain or set was deleted a moment ago, and counts as an empty dump.
fn dump(
    socket: &mut Nfnetlink,
    command: i32,
    family: u8,
    attrs: AttrsBuilder,
    each: impl FnMut(u8, Attrs<'_>),
) -> io::Result<()> {
    match socket.ask(request(command, libc::NLM_F_DUMP, family, attrs), each) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

fn read_tables(
    socket: &mut Nfnetlink,
    only_chains: Option<&[&str]>,
    old: &[NfTable],
    extensions: &mut Extensions<'_>,
) -> io::Result<Vec<NfTable>> {
    let mut tables: Vec<TableBuilder> = Vec::new();
    dump(socket, libc::NFT_MSG_GETTABLE, 0, AttrsBuilder::default(), |family, table| {
        tables.extend(
            Family::from_nfproto(family).and_then(|family| TableBuilder::new(family, table)),
        );
    })?;
    // A dump of chains cannot be limited to one table.
    dump(socket, libc::NFT_MSG_GETCHAIN, 0, AttrsBuilder::default(), |family, chain| {
        let name = chain.text(attr::TABLE).unwrap_or_default();
        if let Some(table) =
            tables.iter_mut().find(|t| t.family().nfproto() == family && t.name() == name)
        {
            table.add_chain(chain);
        }
    })?;
    tables
        .into_iter()
        .map(|table| read_table(socket, table, only_chains, old, extensions))
        .collect()
}

fn read_table(
    socket: &mut Nfnetlink,
    mut table: TableBuilder,
    only_chains: Option<&[&str]>,
    old: &[NfTable],
    extensions: &mut Extensions<'_>,
) -> io::Result<NfTable> {
    let (family, name) = (table.family().nfproto(), table.name().to_owned());
    let within = || AttrsBuilder::default().text(attr::TABLE, &name);
    table.end_chains();
    dump(socket, libc::NFT_MSG_GETSET, family, within(), |_, set| table.add_set(set))?;
    let old = old.iter().find(|old| old.family == table.family() && old.name == name);
    table.fill_sets(old, |set, each| {
        if set.anonymous && only_chains.is_some() {
            return Ok(());
        }
        let attrs = || within().text(attr::SET_NAME, &set.name);
        match set.numbered.and_then(|size| numbered_elements(socket, family, attrs(), size)) {
            Some(messages) => {
                messages.iter().for_each(|message| each(Attrs(message)));
                Ok(())
            }
            None => {
                dump(socket, libc::NFT_MSG_GETSETELEM, family, attrs(), |_, message| each(message))
            }
        }
    })?;
    // The kernel resumes a dump by counting rules from the start, so one of a whole table is quadratic.
    for chain in table.chain_ids() {
        if only_chains.is_some_and(|names| !names.contains(&table.chain_name(chain))) {
            continue;
        }
        let attrs = within().text(attr::RULE_CHAIN, table.chain_name(chain));
        dump(socket, libc::NFT_MSG_GETRULE, family, attrs, |_, rule| {
            table.add_rule(chain, rule, extensions)
        })?;
    }
    Ok(table.finish())
}

/// Asks a map for the keys from zero up, which walks the kernel's list of sets once where a dump
/// walks it three times. `None` unless those keys are all that it has room for.
fn numbered_elements(
    socket: &mut Nfnetlink,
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
    let attrs = set.nested(attr::SET_ELEMENTS, keys);
    let ask = request(libc::NFT_MSG_GETSETELEM, libc::NLM_F_ACK, family, attrs);
    let mut messages = Vec::new();
    // The kernel stops with an error at the first key that is absent, most often the catch-all.
    let _ = socket.ask(ask, |_, message| messages.push(message.0.to_vec()));
    (messages.len() >= size as usize).then_some(messages)
}

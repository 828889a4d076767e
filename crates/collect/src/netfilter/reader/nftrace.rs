//! Turns on the kernel's nftables trace calls without touching the node's ruleset.
//!
//! `nft_do_chain` calls `__nft_trace_packet` for each rule that decides, but only while a static key
//! is on. Any `meta nftrace set` rule in any namespace turns it on, even one that no packet reaches.

use std::{io, thread};

use tracer_model::rule::Family;
use tracer_netfilter::decode::nft_attr as attr;

use super::{error::RulesetError, module, nft::request};
use crate::netlink::{AttrsBuilder, Nfnetlink};

const NAME: &str = "viptrace";

/// Holds that static key on until it is dropped or the process ends, however that happens.
pub struct NftraceKey {
    /// The only reference to the private network namespace that has the rule.
    _socket: Nfnetlink,
}

impl NftraceKey {
    pub fn hold() -> Result<Self, RulesetError> {
        if !module::nftables_safe_to_ask() {
            return Err(RulesetError::NftablesNotLoaded);
        }
        let failed = RulesetError::while_trying("put a trace rule in a private network namespace");
        // `unshare` moves the calling thread to the new namespace, so it is called on a thread that then ends.
        let thread = thread::Builder::new().spawn(install).map_err(&failed)?;
        let installed =
            thread.join().unwrap_or_else(|_| Err(io::Error::other("its thread panicked")));
        let socket = installed.map_err(|error| match error.raw_os_error() {
            Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT) => RulesetError::NftablesNotLoaded,
            _ => failed(error),
        })?;
        Ok(Self { _socket: socket })
    }
}

fn install() -> io::Result<Nfnetlink> {
    // SAFETY: unshare takes no pointer, and CLONE_NEWNET affects only this thread.
    if unsafe { libc::unshare(libc::CLONE_NEWNET) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let new = AttrsBuilder::default;
    let register = libc::NFT_REG_1 as u32;
    let expression = |name, data| new().text(attr::EXPR_NAME, name).nested(attr::EXPR_DATA, data);
    // enum nft_immediate_attributes: DREG, DATA. enum nft_meta_attributes: DREG, KEY, SREG.
    let one = new().be32(1, register).nested(2, new().bytes(attr::DATA_VALUE, &[1]));
    let set_trace = new().be32(2, libc::NFT_META_NFTRACE as u32).be32(3, register);
    let expressions = new()
        .nested(attr::LIST_ITEM, expression("immediate", one))
        .nested(attr::LIST_ITEM, expression("meta", set_trace));
    let table = || new().text(attr::TABLE, NAME);
    let rule = table().text(attr::RULE_CHAIN, NAME).nested(attr::RULE_EXPRESSIONS, expressions);
    let (create, family) = (libc::NLM_F_CREATE, Family::Ip.nfproto());
    let mut socket = Nfnetlink::open()?;
    socket.commit([
        request(libc::NFT_MSG_NEWTABLE, create, family, table()),
        request(libc::NFT_MSG_NEWCHAIN, create, family, table().text(attr::CHAIN_NAME, NAME)),
        request(libc::NFT_MSG_NEWRULE, create | libc::NLM_F_ACK, family, rule),
    ])?;
    Ok(socket)
}

//! Turns on the kernel's nftables trace calls without touching the node's ruleset.
//!
//! `nft_do_chain` calls `__nft_trace_packet` for each rule that decides, but only while a static key
//! is on. Any `meta nftrace set` rule in any namespace turns it on, even one that no packet reaches.

use std::{io, thread};

use tracer_model::rule::Family;

use super::{Error, module, netlink::Netlink, nft::request};
use crate::{attrs::AttrsBuilder, decode::nft_attr as attr, model::Meta};

const NAME: &str = "viptrace";

/// Holds the trace calls on until it is dropped or the process ends, however that happens.
pub struct TraceSwitch {
    /// The only reference to the private network namespace that has the rule.
    _socket: Netlink,
}

impl TraceSwitch {
    pub fn hold() -> Result<Self, Error> {
        if !module::nftables_safe_to_ask() {
            return Err(Error::NftablesNotLoaded);
        }
        let failed = Error::while_trying("put a trace rule in a private network namespace");
        // A thread cannot leave a namespace without a way back, so this one is made to be spent.
        let thread = thread::Builder::new().spawn(install).map_err(&failed)?;
        match thread.join().unwrap_or_else(|_| Err(io::Error::other("its thread panicked"))) {
            Ok(socket) => Ok(Self { _socket: socket }),
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT)
                ) =>
            {
                Err(Error::NftablesNotLoaded)
            }
            Err(error) => Err(failed(error)),
        }
    }
}

fn install() -> io::Result<Netlink> {
    // SAFETY: unshare takes no pointer, and CLONE_NEWNET affects only this thread.
    if unsafe { libc::unshare(libc::CLONE_NEWNET) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let new = AttrsBuilder::default;
    let register = libc::NFT_REG_1 as u32;
    let expression = |name, data| new().text(attr::EXPR_NAME, name).nested(attr::EXPR_DATA, data);
    // enum nft_immediate_attributes: DREG, DATA. enum nft_meta_attributes: DREG, KEY, SREG.
    let one = new().be32(1, register).nested(2, new().bytes(attr::DATA_VALUE, &[1]));
    let set_trace = new().be32(2, Meta::NFTRACE.0.into()).be32(3, register);
    let expressions = new()
        .nested(attr::LIST_ITEM, expression("immediate", one))
        .nested(attr::LIST_ITEM, expression("meta", set_trace));
    let table = || new().text(attr::TABLE, NAME);
    let rule = table().text(attr::RULE_CHAIN, NAME).nested(attr::RULE_EXPRESSIONS, expressions);
    let (create, family) = (libc::NLM_F_CREATE, Family::Ip.nfproto());
    let mut socket = Netlink::open()?;
    socket.commit(&[
        request(libc::NFT_MSG_NEWTABLE, create, family, table()),
        request(libc::NFT_MSG_NEWCHAIN, create, family, table().text(attr::CHAIN_NAME, NAME)),
        request(libc::NFT_MSG_NEWRULE, create | libc::NLM_F_ACK, family, rule),
    ])?;
    Ok(socket)
}

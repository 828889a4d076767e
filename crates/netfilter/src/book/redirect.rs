//! Works out where a namespace's rules send a call whose translation no probe has seen.

use std::net::IpAddr;

use tracer_model::rule::Explanation;

use super::Rulebook;
use crate::{
    Hook, Packet,
    eval::{Fate, Partial, View, Walk},
};

pub struct Translation {
    pub rule: Explanation,
    /// `None` for a redirect, which takes one of the namespace's own addresses.
    pub address: Option<IpAddr>,
    pub port: u16,
    /// The rules have no other way for the call.
    pub is_certain: bool,
}

impl Rulebook {
    /// The likeliest translation of a flow's first packet, if there can be one.
    pub fn translation(&self, packet: &Packet) -> Option<Translation> {
        let hook = if packet.from_node { Hook::Output } else { Hook::Prerouting };
        let view = View::new(packet, Some(hook));
        for hooked in self.hooked(hook, packet).into_iter().filter(|hooked| hooked.base.nat) {
            let judge = self.judge(hooked.table, &view);
            let outcomes =
                Walk::run(judge, hooked.chain, Partial::host(packet.mark), None).outcomes;
            let translations = outcomes.iter().filter(|it| matches!(it.fate, Fate::Nat { .. }));
            let Some(likeliest) = translations.min_by_key(|outcome| outcome.doubts) else {
                continue;
            };
            let Fate::Nat { addresses, ports, .. } = likeliest.fate else { continue };
            return Some(Translation {
                rule: self.inferred(packet, [(hooked, likeliest)])?,
                address: addresses.map(|(first, _)| first),
                port: ports.map_or(packet.dst.port(), |(first, _)| first),
                is_certain: outcomes.len() == 1,
            });
        }
        None
    }
}

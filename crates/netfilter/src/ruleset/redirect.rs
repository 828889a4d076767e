//! Works out where a namespace's rules send a call whose translation no probe has seen.

use std::net::IpAddr;

use tracer_model::rule::Explanation;

use super::Ruleset;
use crate::{
    NfHook, PacketInfo,
    eval::{PacketView, Partial},
};

pub struct LikelyDnat {
    pub rule: Explanation,
    /// `None` for a redirect, which takes one of the namespace's own addresses.
    pub address: Option<IpAddr>,
    pub port: u16,
    /// The rules have no other outcome for the call.
    pub is_certain: bool,
}

impl Ruleset {
    /// The likeliest translation of a flow's first packet, if there can be one.
    pub fn translation(&self, packet: &PacketInfo) -> Option<LikelyDnat> {
        let hook = if packet.from_node { NfHook::Output } else { NfHook::Prerouting };
        let view = PacketView::new(packet, Some(hook));
        for hooked in self.hooked(hook, packet).into_iter().filter(|hooked| hooked.base.nat) {
            let outcomes = hooked.walk(&view, Partial::host(packet.mark)).outcomes;
            let translations = outcomes.iter().filter_map(|it| Some((it, it.translation()?)));
            let Some((likeliest, to)) = translations.min_by_key(|(it, _)| it.doubts) else {
                continue;
            };
            return Some(LikelyDnat {
                rule: self.inferred(packet, [(hooked, likeliest)])?,
                address: to.addresses.map(|(first, _)| first),
                port: to.ports.map_or(packet.dst.port(), |(first, _)| first),
                is_certain: outcomes.len() == 1,
            });
        }
        None
    }
}

//! What a probe knows of a packet besides its headers: its skb, its interfaces and its conntrack entry.

use crate::{
    budget::{EventBudget, Trigger},
    conntrack::Nfct,
};

/// A packet's context at one probe.
#[derive(Clone, Copy)]
pub(crate) struct PacketMeta {
    pub skb: u64,
    pub conntrack: Nfct,
    /// Set by [`follow`] if the packet is wanted.
    pub time: u64,
    pub ifindex: u32,
    pub in_ifindex: u32,
    /// It is being dropped.
    pub dropping: bool,
    /// It is at ingress, so whatever was tracked in this skb before was another packet.
    pub arriving: bool,
    pub is_decrypted: bool,
    /// Those of the [`EventHeader`]'s flags that are known before it is written.
    pub flags: u16,
    /// These two are for watch mode alone. The sampler sets the trigger, and [`follow`] the budget.
    pub trigger: Trigger,
    pub budget: EventBudget,
}

impl PacketMeta {
    /// With no interface and no conntrack entry.
    #[inline(always)]
    pub(crate) fn new(skb: u64, dropping: bool) -> Self {
        let conntrack = Nfct(0);
        Self {
            skb,
            conntrack,
            time: 0,
            ifindex: 0,
            in_ifindex: 0,
            dropping,
            arriving: false,
            is_decrypted: false,
            flags: 0,
            trigger: Trigger::None,
            budget: EventBudget::NONE,
        }
    }
}

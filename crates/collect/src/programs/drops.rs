//! Which hook a drop came from, and what its programs left in the packet.

use tracer_model::record::{BpfDrop, CiliumDrop, Context, Dropped, Hook, Link, Product};

use super::attached::LinkAttachments;

const TC_INGRESS: &[Hook] = &[Hook::TcxIngress, Hook::TcIngress];
const TC_EGRESS: &[Hook] = &[Hook::TcxEgress, Hook::TcEgress];
const XDP_FUNCTIONS: &[&str] =
    &["do_xdp_generic", "netif_receive_generic_xdp", "veth_xdp_", "veth_poll"];
const REDIRECT_FUNCTIONS: &[&str] = &["skb_do_redirect", "bpf_redirect", "bpf_out_neigh"];

/// The hooks whose programs would have had a packet freed in this way. `has_reasons` is whether the kernel has
/// a reason for tc's drops.
pub(super) fn suspect_hooks(
    dropped: &Dropped,
    at: &Context,
    link: &Link,
    has_reasons: bool,
) -> &'static [Hook] {
    let is_on_ingress = at.in_link == at.link;
    match dropped.reason.as_deref() {
        // A netkit pair gives the packet to its other end before its programs run. It also drops for a link that is down.
        None if dropped.freed_in(&["netkit_xmit"]) && link.up => {
            match (dropped.in_pod, is_on_ingress) {
                (true, _) => &[Hook::NetkitPrimary],
                (false, true) => &[Hook::NetkitPeer],
                (false, false) => &[],
            }
        }
        _ if dropped.in_pod => &[],
        Some("TC_INGRESS") => TC_INGRESS,
        Some("TC_EGRESS") => TC_EGRESS,
        Some("XDP") => Hook::XDP,
        None if dropped.freed_in(XDP_FUNCTIONS) => Hook::XDP,
        None if is_failed_redirect(dropped) && is_on_ingress => Hook::AFTER_INGRESS,
        None if is_failed_redirect(dropped) => Hook::AFTER_EGRESS,
        _ if has_reasons => &[],
        // Before Linux 5.18 the kernel names only the function, which has tc's hook inlined.
        None if dropped.freed_in(&["netif_receive_skb_core", "sch_handle_ingress"]) => TC_INGRESS,
        None if dropped.freed_in(&["dev_queue_xmit", "sch_handle_egress"]) && link.up => TC_EGRESS,
        _ => &[],
    }
}

fn is_failed_redirect(dropped: &Dropped) -> bool {
    dropped.freed_in(REDIRECT_FUNCTIONS)
}

/// `None` if no program sits at these hooks.
pub(super) fn bpf_drop(
    dropped: &Dropped,
    hooks: &[Hook],
    attachments: &LinkAttachments,
    control: [u32; 6],
) -> Option<BpfDrop> {
    let programs: Vec<_> =
        attachments.programs.iter().filter(|it| hooks.contains(&it.hook)).cloned().collect();
    let is_failed_redirect = is_failed_redirect(dropped);
    // XDP has no control block.
    let has_notice = !is_failed_redirect
        && !Hook::XDP.contains(&programs.first()?.hook)
        && programs.iter().any(|program| program.product() == Some(Product::Cilium));
    let drop = BpfDrop {
        has_other_filters: attachments.other_filters.iter().any(|hook| hooks.contains(hook)),
        is_failed_redirect,
        cilium: cilium_notice(control).filter(|_| has_notice),
        programs,
    };
    Some(drop).filter(|drop| !drop.programs.is_empty())
}

/// With its drop notices off, Cilium leaves other things in these words, which are told apart by their range.
fn cilium_notice(
    [source, destination, reason, endpoint, verdict, _]: [u32; 6],
) -> Option<CiliumDrop> {
    const FIRST_REASON: u8 = 130;
    const TC_ACT_SHOT: u8 = 2;
    let reason = match reason.cast_signed() {
        // Older versions negate it, and newer ones put a detail in the next byte.
        negated @ -255..0 => negated.unsigned_abs() as u8,
        0..=0xffff => reason as u8,
        _ => return None,
    };
    let is_complete = verdict as u8 == TC_ACT_SHOT;
    let identities = Some((source, destination)).filter(|_| is_complete);
    let receiver = u16::try_from(endpoint).ok().filter(|_| is_complete);
    Some(CiliumDrop { reason, identities, receiver }).filter(|_| reason >= FIRST_REASON)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ciliums_reason_is_read_in_each_of_its_forms_and_nothing_else_is() {
        let reason = |word| cilium_notice([0, 0, word, 0, 0, 0]).map(|notice| notice.reason);
        for word in [133, 7 << 8 | 133, (-133i32).cast_unsigned()] {
            assert_eq!(reason(word), Some(133), "{word:#x}");
        }
        for word in [0, 1, 129, 0x0a00_0085] {
            assert_eq!(reason(word), None, "{word:#x}");
        }
    }

    #[test]
    fn the_receiver_is_read_from_a_whole_notice_only() {
        let receiver = |word, verdict| cilium_notice([0, 0, 133, word, verdict, 0])?.receiver;
        assert_eq!([receiver(1503, 2), receiver(0, 2)], [Some(1503), Some(0)]);
        assert_eq!([receiver(1503, 0), receiver(0x0a00_0085, 2)], [None, None]);
    }
}

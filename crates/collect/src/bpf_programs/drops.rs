//! Attributes a `kfree_skb` event to the BPF programs at an XDP, tc or netkit hook.
//!
//! The kernel does not say which program returned the verdict. The drop reason or the freeing
//! function gives the hook, and all programs there are reported. Cilium also leaves its own reason
//! in `skb->cb`.

use tracer_model::record::{BpfDrop, CiliumDrop, Context, Dropped, Hook, Link, Product};

use super::attached::LinkAttachments;

const TC_INGRESS: &[Hook] = &[Hook::TcxIngress, Hook::TcIngress];
const TC_EGRESS: &[Hook] = &[Hook::TcxEgress, Hook::TcEgress];
const XDP_FUNCTIONS: &[&str] =
    &["do_xdp_generic", "netif_receive_generic_xdp", "veth_xdp_", "veth_poll"];
const REDIRECT_FUNCTIONS: &[&str] = &["skb_do_redirect", "bpf_redirect", "bpf_out_neigh"];

/// The hooks whose programs could have caused this drop. `has_reasons` is whether the kernel has
/// drop reasons for tc.
pub(super) fn suspect_hooks(
    dropped: &Dropped,
    at: &Context,
    link: &Link,
    has_reasons: bool,
) -> &'static [Hook] {
    let is_on_ingress = at.in_link == at.link;
    match dropped.reason.as_deref() {
        // `netkit_xmit` assigns the skb to the peer device before it runs the programs, so the
        // device tells the direction. It also drops when the interface is down.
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
        // Before Linux 5.18 there is only the freeing function, into which the tc hook may be
        // inlined.
        None if dropped.freed_in(&["netif_receive_skb_core", "sch_handle_ingress"]) => TC_INGRESS,
        None if dropped.freed_in(&["dev_queue_xmit", "sch_handle_egress"]) && link.up => TC_EGRESS,
        _ => &[],
    }
}

fn is_failed_redirect(dropped: &Dropped) -> bool {
    dropped.freed_in(REDIRECT_FUNCTIONS)
}

/// `None` if no program is attached at these hooks. `control` is the start of `skb->cb`.
pub(super) fn bpf_drop(
    dropped: &Dropped,
    hooks: &[Hook],
    attachments: &LinkAttachments,
    control: [u32; 6],
) -> Option<BpfDrop> {
    let programs: Vec<_> =
        attachments.programs.iter().filter(|it| hooks.contains(&it.hook)).cloned().collect();
    let is_failed_redirect = is_failed_redirect(dropped);
    // An XDP program cannot write to `skb->cb`.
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

/// Decodes the drop notification that Cilium prepares in `skb->cb`. With notifications disabled
/// these words hold other values, so only a reason in Cilium's range is accepted.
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

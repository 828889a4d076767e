//! Collects the jumps that a packet takes among nftables chains in one run of `nft_do_chain`, until a verdict.
//!
//! Most packets that jump are not wanted, or reach no verdict of interest. Storing a rule's handle is far cheaper than
//! parsing the packet at each jump to find that out. The store is per CPU, so a packet that moves to another CPU
//! between two rules loses its jumps, and user space works them out from the ruleset.

use aya_ebpf::{macros::map, maps::PerCpuArray, programs::ProbeContext};
use tracer_common::JumpList;

use crate::kernel::{Pointer, hidden_from_compiler};

/// A softirq can run other packets through the rules in the middle of this one's, so each CPU has several slots.
const SLOTS: u32 = 64;

#[repr(C)]
struct PendingJumps {
    skb: Pointer,
    base_chain: Pointer,
    jumps: JumpList,
}

#[map]
static JUMPS: PerCpuArray<PendingJumps> = PerCpuArray::with_max_entries(SLOTS, 0);

/// # Safety
/// The caller is a kprobe program, and holds no other reference into [`JUMPS`] while it uses the result. The slot is
/// this CPU's own, and the kernel runs one kprobe program at a time on a CPU, so nothing else can touch it.
#[inline(always)]
unsafe fn slot<'a>(skb: Pointer) -> Option<&'a mut PendingJumps> {
    // SAFETY: the pointer is to a map value, and the caller vouches that nothing else uses it.
    JUMPS.get_ptr_mut((skb.0 >> 8) as u32 % SLOTS).map(|pending| unsafe { &mut *pending })
}

/// Stores a jump. False if the list is full, and the jump has to be an event of its own.
#[inline(always)]
pub(crate) fn push(_: &ProbeContext, skb: Pointer, base_chain: Pointer, handle: u64) -> bool {
    // SAFETY: only a kprobe program has such a context, and the reference ends with this function.
    let Some(pending) = (unsafe { slot(skb) }) else { return false };
    // Nothing clears the list when a base chain ends in an accept policy. So a new run is recognised by another skb, by
    // another base chain, or by the first jump coming again.
    if pending.skb != skb || pending.base_chain != base_chain || pending.jumps.first[0] == handle {
        (pending.skb, pending.base_chain, pending.jumps.taken) = (skb, base_chain, 0);
    }
    let index = hidden_from_compiler(pending.jumps.taken) as usize;
    pending.jumps.taken += 1;
    pending.jumps.first.get_mut(index).map(|free| *free = handle).is_some()
}

/// Moves the stored jumps to `jumps`. Call it for a flow's first packet only: no other packet's jumps are stored, so it
/// would get those of an earlier packet in the same skb.
#[inline(always)]
pub(crate) fn take(_: &ProbeContext, skb: Pointer, base_chain: Pointer, jumps: &mut JumpList) {
    // SAFETY: as in `push`.
    if let Some(pending) = unsafe { slot(skb) }
        && pending.skb == skb
        && pending.base_chain == base_chain
    {
        *jumps = pending.jumps;
        pending.skb = Pointer::NULL;
    }
}

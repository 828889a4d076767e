//! Keeps the jumps that a packet takes among nftables' chains, until a rule decides on it.
//!
//! Most packets that jump are not wanted, or come to no rule of interest. Noting a jump is far cheaper than finding
//! that out each time. A packet that changes processors on its way loses its jumps, and user space works them out.

use aya_ebpf::{macros::map, maps::PerCpuArray, programs::ProbeContext};
use tracer_common::JumpList;

use crate::kernel::{Pointer, hidden_from_compiler};

/// A packet can be interrupted by others on its processor.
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

/// False if there is no room for it.
#[inline(always)]
pub(crate) fn push(_: &ProbeContext, skb: Pointer, base_chain: Pointer, handle: u64) -> bool {
    // SAFETY: only a kprobe program has such a context, and the reference ends with this function.
    let Some(pending) = (unsafe { slot(skb) }) else { return false };
    // A chain that ends in its policy says nothing, so only a new chain or a repeat shows its end.
    if pending.skb != skb || pending.base_chain != base_chain || pending.jumps.first[0] == handle {
        (pending.skb, pending.base_chain, pending.jumps.taken) = (skb, base_chain, 0);
    }
    let index = hidden_from_compiler(pending.jumps.taken) as usize;
    pending.jumps.taken += 1;
    pending.jumps.first.get_mut(index).map(|free| *free = handle).is_some()
}

/// Moves a first packet's jumps to `jumps`. Any other packet would find those of an earlier one in its buffer.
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

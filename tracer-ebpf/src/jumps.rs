//! Keeps the jumps that a packet takes among nftables' chains, until a rule decides on it.
//!
//! Most packets that jump are not wanted, or come to no rule of interest. Noting a jump is far cheaper than finding
//! that out each time. A packet that changes processors on its way loses its jumps, and user space works them out.

use aya_ebpf::{macros::map, maps::PerCpuArray};
use tracer_common::JumpList;

use crate::kernel::{Pointer, opaque};

/// A packet can be interrupted by others on its processor.
const PLACES: u32 = 64;

#[repr(C)]
struct Note {
    skb: Pointer,
    base_chain: Pointer,
    jumps: JumpList,
}

#[map]
static JUMPS: PerCpuArray<Note> = PerCpuArray::with_max_entries(PLACES, 0);

#[inline(always)]
fn place(skb: Pointer) -> Option<&'static mut Note> {
    // SAFETY: the value is this processor's own, which runs one kprobe program at a time. No caller takes it twice.
    JUMPS.get_ptr_mut((skb.0 >> 8) as u32 % PLACES).map(|note| unsafe { &mut *note })
}

/// False if there is no room for it.
#[inline(always)]
pub(crate) fn note(skb: Pointer, base_chain: Pointer, handle: u64) -> bool {
    let Some(note) = place(skb) else { return false };
    // A chain that ends in its policy says nothing, so only a new chain or a repeat shows its end.
    if note.skb != skb || note.base_chain != base_chain || note.jumps.first[0] == handle {
        (note.skb, note.base_chain, note.jumps.taken) = (skb, base_chain, 0);
    }
    let index = opaque(note.jumps.taken) as usize;
    note.jumps.taken += 1;
    note.jumps.first.get_mut(index).map(|free| *free = handle).is_some()
}

/// Moves a first packet's jumps to `jumps`. Any other packet would find those of an earlier one in its buffer.
#[inline(always)]
pub(crate) fn take(skb: Pointer, base_chain: Pointer, jumps: &mut JumpList) {
    if let Some(note) = place(skb).filter(|note| note.skb == skb && note.base_chain == base_chain) {
        *jumps = note.jumps;
        note.skb = Pointer::NULL;
    }
}

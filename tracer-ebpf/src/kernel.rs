//! Reads kernel memory with `bpf_probe_read_kernel`, and steers the verifier.
//!
//! rustc emits no CO-RE relocations, so a kernel pointer is a plain number here, and user space takes the offsets from
//! BTF. A read that faults gives zero, so a chain of reads through a null or stale pointer ends in zero too.

use core::{
    arch::asm,
    mem::{MaybeUninit, transmute},
};

use aya_ebpf::helpers::{
    bpf_ktime_get_ns,
    generated::{bpf_probe_read_kernel, bpf_probe_read_kernel_str},
};
use tracer_common::{CAST_BYTES, CAST_MARK, Text};
use zerocopy::FromBytes;

use crate::maps::constant;

/// The address of a kernel object.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes)]
#[repr(transparent)]
pub(crate) struct Pointer(pub u64);

impl Pointer {
    pub(crate) const NULL: Self = Self(0);

    /// Makes a scalar of a pointer that the verifier tracks, by reading it back from the stack as kernel memory.
    #[inline(always)]
    pub(crate) fn of<T>(known: *const T) -> Self {
        let address = known as u64;
        Self(&raw const address as u64).load(0)
    }

    #[inline(always)]
    pub(crate) fn is_null(self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub(crate) fn at(self, offset: u32) -> Self {
        Self(self.0 + u64::from(offset))
    }

    #[inline(always)]
    pub(crate) fn read<T: FromBytes>(self, offset: u32) -> T {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the helper writes all of `value`, with zeros if it faults, and any bytes are a `T`.
        unsafe {
            self.at(offset).copy(value.as_mut_ptr().cast(), size_of::<T>() as u32);
            value.assume_init()
        }
    }

    /// The same with no helper, where the kernel can cast an address to a pointer that is safe to load from. That is
    /// several times as quick, and takes longer to verify, so it is for the reads that every packet or call pays for.
    #[inline(always)]
    pub(crate) fn load<T: FromBytes>(self, offset: u32) -> T {
        const { assert!(size_of::<T>() <= CAST_BYTES) };
        let cast_type = constant!(LAYOUT.cast_type);
        if cast_type == 0 {
            return self.read(offset);
        }
        let mut value = MaybeUninit::<T>::uninit();
        let (from, to, length) = (self.at(offset), value.as_mut_ptr().cast(), size_of::<T>());
        // SAFETY: each arm writes all of `value`, with zeros if it faults, and any bytes are a `T`.
        unsafe {
            match align_of::<T>() {
                1 => from.copy_words::<u8>(cast_type, to, length),
                2 => from.copy_words::<u16>(cast_type, to, length),
                4 => from.copy_words::<u32>(cast_type, to, length),
                _ => from.copy_words::<u64>(cast_type, to, length),
            }
            value.assume_init()
        }
    }

    /// # Safety
    /// `to` is aligned for words, and has room for `length` bytes, which are no more than [`CAST_BYTES`].
    #[inline(always)]
    unsafe fn copy_words<Word>(self, cast_type: u32, to: *mut u8, length: usize) {
        // SAFETY: the loader makes this a call of `bpf_rdonly_cast`, whose result can be loaded from as far as the
        // type goes. The caller vouches for `to`, and the instruction changes nothing.
        unsafe {
            let cast: extern "C" fn(u64, u32) -> *const Word = transmute(CAST_MARK as usize);
            let words = cast(self.0, cast_type);
            for index in 0..length / size_of::<Word>() {
                to.cast::<Word>().add(index).write(words.add(index).read_volatile());
            }
            if length > size_of::<Word>() {
                // The compiler would keep so many words in registers, and spill them where stacks have no room.
                asm!("{0} = {0}", in(reg) to, options(nostack));
            }
        }
    }

    /// # Safety
    /// `to` has room for `length` bytes.
    #[inline(always)]
    pub(crate) unsafe fn copy(self, to: *mut u8, length: u32) -> bool {
        // SAFETY: the caller vouches for `to`, and the helper checks the source.
        unsafe { bpf_probe_read_kernel(to.cast(), length, self.0 as *const _) == 0 }
    }

    /// Copies a C string, cut to fit.
    #[inline(always)]
    pub(crate) fn copy_text(self, to: &mut Text) {
        // SAFETY: the length is that of `to`, and the helper checks the source.
        unsafe {
            bpf_probe_read_kernel_str(to.as_mut_ptr().cast(), to.len() as u32, self.0 as *const _)
        };
    }
}

/// Copies a value onto itself with a helper, which makes the verifier forget the ranges that it knew for it.
///
/// The verifier walks every path, and prunes one only where its state matches one that it has already checked. After
/// this call, the paths that led to different values have the same state, so the code that follows is checked once.
/// Verification is most of viptrace's start-up time.
#[inline(always)]
pub(crate) fn hide_from_verifier<T>(value: &mut T) {
    let at = (&raw mut *value).cast::<u8>();
    // SAFETY: the stack cannot fault, and every byte is written with the value that it has.
    unsafe { Pointer(at as u64).copy(at, size_of::<T>() as u32) };
}

/// [`hide_from_verifier`] for one number, with no helper. The verifier only tracks a value that is stored at the start
/// of an 8-byte stack slot.
#[inline(always)]
pub(crate) fn hidden_from_verifier(value: u32) -> u32 {
    let mut slot = MaybeUninit::<u64>::uninit();
    // SAFETY: the second half of the slot is aligned for the value, and is written before it is read.
    unsafe {
        let half = slot.as_mut_ptr().cast::<u32>().add(1);
        half.write_volatile(value);
        half.read_volatile()
    }
}

/// Keeps the compiler from turning arithmetic on this value back into branches, which the verifier would follow.
#[inline(always)]
pub(crate) fn hidden_from_compiler(mut value: u64) -> u64 {
    // SAFETY: the instruction changes nothing. With an empty template, the kernel refuses the object's line info.
    unsafe { asm!("{0} = {0}", inout(reg) value, options(pure, nomem, nostack)) };
    value
}

/// A `struct net_device`, or null.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct NetDevice(pub Pointer);

impl NetDevice {
    #[inline(always)]
    pub(crate) fn ifindex(self) -> u32 {
        self.0.read(constant!(LAYOUT.dev_ifindex))
    }

    #[inline(always)]
    pub(crate) fn netns(self) -> u32 {
        netns_inode(self.0.read(constant!(LAYOUT.dev_net)))
    }

    /// The other end of a veth or netkit pair, which starts the driver's private data. That is read for any driver, so
    /// it counts only if it points to another device that points back.
    #[inline(always)]
    pub(crate) fn peer(self) -> Option<Self> {
        let private = constant!(LAYOUT.dev_private);
        let peer: Pointer = self.0.read(private);
        (!peer.is_null() && peer != self.0 && peer.read::<Pointer>(private) == self.0)
            .then_some(Self(peer))
    }
}

/// The inode number of a `struct net`.
#[inline(always)]
pub(crate) fn netns_inode(net: Pointer) -> u32 {
    net.read(constant!(LAYOUT.net_inode))
}

#[inline(always)]
pub(crate) fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

//! Integers in maps, which other CPUs and interrupting probes use at the same time.
//!
//! No `&mut` to such a value can be sound, and this target has atomics of 64 bits only. So each access is one
//! instruction that the compiler can neither split, merge nor repeat, which is all that a relaxed atomic access is. A
//! read followed by a write is two accesses, and its user has to tolerate a race.

use core::{arch::asm, cell::UnsafeCell};

#[repr(transparent)]
pub(crate) struct Relaxed<T>(UnsafeCell<T>);

macro_rules! accessors {
    ($($type:ident),+) => {$(
        // SAFETY: the integer is only ever reached through the single instructions below.
        unsafe impl Sync for Relaxed<$type> {}

        impl Relaxed<$type> {
            #[inline(always)]
            pub(crate) fn get(&self) -> $type {
                let value: u64;
                // SAFETY: the pointer comes from a reference, so it is aligned and valid for this size.
                unsafe {
                    asm!(
                        concat!("{value} = *(", stringify!($type), " *)({at} + 0)"),
                        value = lateout(reg) value,
                        at = in(reg) self.0.get(),
                        options(nostack, readonly),
                    );
                }
                value as $type
            }

            #[inline(always)]
            pub(crate) fn set(&self, value: $type) {
                // SAFETY: as above, and the cell allows writing through a shared reference.
                unsafe {
                    asm!(
                        concat!("*(", stringify!($type), " *)({at} + 0) = {value}"),
                        value = in(reg) u64::from(value),
                        at = in(reg) self.0.get(),
                        options(nostack),
                    );
                }
            }
        }
    )+};
}

accessors!(u16, u32, u64);

impl Relaxed<u32> {
    #[inline(always)]
    pub(crate) fn atomic_add(&self, amount: u32) {
        // SAFETY: the pointer comes from a reference, and the cell allows writing through it.
        unsafe {
            asm!("lock *(u32 *)({} + 0) += {}", in(reg) self.0.get(), in(reg) u64::from(amount), options(nostack))
        };
    }
}

impl Relaxed<u64> {
    /// For a counter that all CPUs share.
    #[inline(always)]
    pub(crate) fn atomic_add(&self, amount: u64) {
        // SAFETY: the pointer comes from a reference, and the cell allows writing through it.
        unsafe {
            asm!("lock *(u64 *)({} + 0) += {}", in(reg) self.0.get(), in(reg) amount, options(nostack))
        };
    }

    #[inline(always)]
    pub(crate) fn add(&self, amount: u64) {
        self.set(self.get() + amount);
    }
}

//! viptrace's probes. They match, follow and record; they never judge or alter a packet.
//!
//! Every probe that has a packet takes the same three steps: [`parse`] finds its tuple, [`follow`] decides whether it
//! is wanted, and [`emit`] writes the event to the ring buffer. A packet is *wanted* if it matches the filter or
//! belongs to a *followed* flow, which is one whose tuples are in the flow table.
//!
//! Two limits of the verifier explain most of the `inline` attributes and the unusual code:
//! - It checks a static function anew at each call, which is most of viptrace's start-up time, but a global function
//!   only once. So functions that many places call are `no_mangle`. Linux 5.10 demands that those take and return
//!   scalars.
//! - A chain of calls may use 512 bytes of stack in all, and on Linux 5.10 the tc programs come close to that.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod budget;
mod cache;
mod caller;
mod calls;
mod conntrack;
mod drop;
mod emit;
mod except;
mod expected;
mod expression;
mod fast_path;
mod filter;
mod flows;
mod follow;
mod jumps;
mod kernel;
mod kprobes;
mod last_packet;
mod maps;
mod meta;
mod namespace;
mod neighbour;
mod ovs;
mod parse;
mod payload;
mod prefilter;
mod relaxed;
mod report;
mod requests;
mod returning;
mod ring;
mod rules;
mod sampler;
mod skb;
mod skb_tracking;
mod tap;
mod tc;
mod tc_packet;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses a program that can reach this, so no loaded probe can panic.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

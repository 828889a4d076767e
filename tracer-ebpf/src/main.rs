//! viptrace's probes. They match, follow and record; they never judge or alter a packet.
//!
//! Every probe takes the same three steps: [`parse`] finds the flow that a packet belongs to,
//! [`follow`] decides whether that flow is wanted, and [`emit`] writes the event.
//!
//! The verifier checks a function anew at each call, which is most of viptrace's start-up. It checks an exported one
//! only once. So those that many places call are exported, and take and give plain integers, as Linux 5.10 demands.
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
mod ovs;
mod parse;
mod prefilter;
mod relaxed;
mod report;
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

//! viptrace's probes. They match, follow and record; they never judge or alter a packet.
//!
//! Every probe takes the same three steps: [`parse`] finds the flow that a packet belongs to,
//! [`follow`] decides whether that flow is wanted, and [`emit`] writes the event.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod allowance;
mod caller;
mod calls;
mod conntrack;
mod crossing;
mod drop;
mod emit;
mod except;
mod expression;
mod flows;
mod follow;
mod frame;
mod jumps;
mod kernel;
mod kprobes;
mod maps;
mod namespace;
mod parse;
mod plain;
mod report;
mod ring;
mod rules;
mod sentry;
mod shared;
mod skb;
mod switch;
mod tap;
mod tc;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses a program that can reach this, so no loaded probe can panic.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

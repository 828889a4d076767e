//! `cargo xtask demo`: traces a broken kubenet node, repairs it, and traces it again.
//!
//! The node's namespaces end with this process, so Ctrl-C leaves nothing behind either.

use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use viptrace_tests::lab::Lab;
use viptrace_tests::scenario::{self, Scenario};
use viptrace_tests::tracer::Tracer;

fn main() -> Result<()> {
    let fault = scenario::named("same_node_reply").context("the scenario is missing")?;
    let lab = fault.lab()?;
    let say = |text: &str| println!("{}", lab.family.expand(text));

    say("A node made of network namespaces has two pods on the bridge cbr0.");
    say("The pod {client} calls the service {shop}:443, whose backend is the pod {api}.");
    say("The call times out, though no packet is dropped.\n");
    show(&lab, fault, Scenario::provoke)?;

    say("$ sysctl -w net.bridge.bridge-nf-call-iptables=1");
    fault.mend(&lab)?;
    show(&lab, fault, Scenario::confirm)?;
    say("The call works. The node is removed, and this machine's network was never touched.");
    Ok(())
}

fn show(lab: &Lab, fault: &Scenario, call: fn(&Scenario, &Lab) -> Result<()>) -> Result<()> {
    println!("$ viptrace {}", lab.family.expand(fault.target));
    let mut tracer = Tracer::start_text(lab, fault.target)?;
    call(fault, lab)?;
    // The last packets of the connection follow the call's return.
    tracer.read_until(Duration::from_millis(300), |_| false);
    let trace = tracer.signal(Signal::SIGINT)?;
    trace.has_exit_code(0)?;
    println!("{}", trace.screen());
    Ok(())
}

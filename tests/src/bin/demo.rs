//! `cargo xtask demo`: asks why a call fails on a broken node, traces the call, repairs the node, and traces it again.
//!
//! The node's namespaces end with this process, so Ctrl-C leaves nothing behind either.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use nix::sys::signal::Signal;
use viptrace_tests::lab::Lab;
use viptrace_tests::proxy::Rules;
use viptrace_tests::scenario::{self, Scenario};
use viptrace_tests::tracer::Tracer;

/// The exit status of `why` for a call that fails.
const BLOCKED: i32 = 3;

#[derive(Parser)]
#[command(bin_name = "cargo xtask demo")]
struct Options {
    #[arg(default_value = "same-node")]
    fault: Fault,
}

#[derive(Clone, Copy, ValueEnum)]
enum Fault {
    /// Pods cannot reach a service whose backend is on their node
    SameNode,
    /// Half the replicas have addresses from the runtime's own bridge
    Replicas,
    /// DNS works only when the chosen server is on the same node
    Dns,
    /// A service refuses connections, though its pod answers
    NotReady,
    /// Another node advertises an address that cannot be reached
    NodeAddress,
    /// On Open vSwitch, another node's address flaps during the trace
    Flap,
}

struct Story {
    scenario: &'static str,
    /// With two, the first answers, and the calls take turns.
    backends: &'static [&'static str],
    /// What `why` is asked about. A fault that only begins during the trace has none.
    called: Option<&'static str>,
    trouble: &'static str,
    repair: &'static str,
}

impl Fault {
    fn story(self) -> Story {
        match self {
            Self::SameNode => Story {
                scenario: "same_node_reply",
                backends: &[],
                called: Some("{shop}:443"),
                trouble: "The pod {client} calls the service {shop}:443, whose backend {api} is on the same bridge.\n\
                          The call times out, though the node drops no packet.",
                repair: "$ sysctl -w net.bridge.bridge-nf-call-iptables=1",
            },
            Self::Replicas => Story {
                scenario: "endpoint_on_the_runtime_bridge",
                backends: &["{far}", "{stray}"],
                called: Some("{shop}:443"),
                trouble: "The service {shop}:443 has two replicas, and every second call times out.",
                repair: "The stray replica is taken out of the service.",
            },
            Self::Dns => Story {
                scenario: "vxlan_blocked_between_nodes",
                backends: &["{api}", "{far}"],
                called: Some("{resolver}:53"),
                trouble: "The DNS service {resolver} has two servers, and every second query times out.",
                repair: "The network between the nodes now lets the tunnel's port through.",
            },
            Self::NotReady => Story {
                scenario: "no_ready_endpoint",
                backends: &[],
                called: Some("{shop}:443"),
                trouble: "The service {shop}:443 refuses connections, though its pod {api} is running.",
                repair: "The pod becomes ready.",
            },
            Self::NodeAddress => Story {
                scenario: "vxlan_peer_address_is_vacant",
                backends: &[],
                called: Some("{shop}:443"),
                trouble: "Calls to the service {shop}:443 time out while its backend's node advertises {vacant}.",
                repair: "That node advertises {peer} again.",
            },
            Self::Flap => Story {
                scenario: "switch_peer_address_flaps",
                backends: &[],
                called: None,
                trouble: "The node runs Open vSwitch. A call to the service {shop}:443 works, and then its backend's\n\
                          node advertises {peer_alias} in place of {peer}. The next call times out.",
                repair: "That node advertises {peer} again.",
            },
        }
    }
}

fn main() -> Result<()> {
    let story = Options::parse().fault.story();
    let fault = scenario::named(story.scenario).context("the scenario is missing")?;
    let lab = fault.lab()?;
    let say = |text: &str| println!("{}", lab.family.expand(text));
    if !story.backends.is_empty() {
        lab.sync(Rules::to(story.backends))?;
    }

    say("This node and its pods are made of network namespaces.");
    say(story.trouble);
    if let Some(called) = story.called {
        let question = format!("why {{client}} {called}");
        if ask(&lab, &question)? != Some(BLOCKED) {
            say("Nothing on this node stops the call, so now it is made.");
            ask(&lab, &format!("{question} --call"))?;
        }
        say("A trace shows the same in the client's own traffic.");
    }
    show(&lab, fault, || {
        if !story.backends.is_empty() {
            fault.confirm(&lab)?;
        }
        fault.provoke(&lab)
    })?;

    say(story.repair);
    fault.mend(&lab)?;
    show(&lab, fault, || fault.confirm(&lab))?;
    say("The call works. The node is removed, and this machine's network was never touched.");
    Ok(())
}

/// Gives the exit status.
fn ask(lab: &Lab, arguments: &str) -> Result<Option<i32>> {
    println!("\n$ viptrace {}", lab.family.expand(arguments));
    let answer = Tracer::spawn(lab, Tracer::subcommand(lab.family, arguments)?)?.finish()?;
    answer.check(matches!(answer.exit_code, Some(0 | BLOCKED)), "it gave no verdict")?;
    println!("{}", answer.screen());
    Ok(answer.exit_code)
}

fn show(lab: &Lab, fault: &Scenario, call: impl FnOnce() -> Result<()>) -> Result<()> {
    println!("\n$ viptrace {}", lab.family.expand(fault.target));
    let mut tracer = Tracer::start_text(lab, fault.target)?;
    call()?;
    // The last packets of the connection follow the call's return.
    tracer.read_until(Duration::from_millis(300), |_| false);
    let trace = tracer.signal(Signal::SIGINT)?;
    trace.has_exit_code(0)?;
    println!("{}", trace.screen());
    Ok(())
}

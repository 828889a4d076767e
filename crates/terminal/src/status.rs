//! What a live trace tells the user beside its results.

use std::time::Duration;

use tracer_analysis::Status;
use tracer_model::{
    facts::Facts,
    record::{Hook, LinkKind, Start},
    time::Time,
};
use tracer_output::unseen_xdp;

use crate::console;

/// The plugin sets this variable, since it greets with the names that the user gave.
const NO_GREETING: &str = "VIPTRACE_NO_GREETING";
const HINT_AFTER: Duration = Duration::from_secs(5);
const NOTHING: &str =
    "Nothing has matched for 5 s. Does the client or the backend run on this node?";
const OLD_CONNECTIONS: &str = "This node has eBPF programs at connect(). A connection that they translated before \
    the trace began holds only its backend's address, so trace the pod to see it.";

#[derive(Default)]
pub struct StatusLine {
    /// When the trace began, until something matches or the user is told that nothing has.
    waiting_since: Option<Time>,
}

impl StatusLine {
    pub fn start(&mut self, start: &Start, facts: &Facts) {
        self.waiting_since = Some(start.time);
        if std::env::var_os(NO_GREETING).is_none() {
            let (subject, node, links) = (&start.subject, &start.node, interface_list(facts));
            let verb = if start.is_watch { "Watching" } else { "Tracing" };
            console::tell(&format!("{verb} {subject} on {node}: {links}. Ctrl-C to stop."));
        }
        let mut reasons: Vec<(&str, Vec<&str>)> = Vec::new();
        for missing in start.probes.missing.iter().filter(|missing| !missing.unused) {
            let hides = missing.hides.as_str();
            match reasons.iter_mut().find(|(reason, _)| *reason == missing.reason) {
                Some((_, hidden)) if hidden.contains(&hides) => {}
                Some((_, hidden)) => hidden.push(hides),
                None => reasons.push((&missing.reason, vec![hides])),
            }
        }
        for (reason, hidden) in reasons {
            let more = if hidden.len() > 2 { ", and more (see `viptrace check`)" } else { "" };
            let first = hidden[..hidden.len().min(2)].join(", ");
            tell_wrapped(&format!("Not shown ({reason}): {first}{more}."));
        }
    }

    pub fn matched(&mut self) {
        self.waiting_since = None;
    }

    pub fn tick(&mut self, now: Time, status: Status, facts: &Facts) {
        if self.waiting_since.take_if(|since| now.since(*since) >= HINT_AFTER).is_some() {
            tell_wrapped(&why_nothing_matches(facts));
        }
        show_counts(status);
    }
}

fn tell_wrapped(text: &str) {
    textwrap::wrap(text, 100).iter().for_each(|line| console::tell(line));
}

/// Gives only the causes that are possible on this node.
fn why_nothing_matches(facts: &Facts) -> String {
    let mut sentences = vec![NOTHING.to_owned()];
    if facts.has_socket_programs() {
        sentences.push(OLD_CONNECTIONS.to_owned());
    }
    for link in facts.links() {
        let drops = facts.xdp_drops(link.index).and_then(|drops| drops.count);
        for program in facts.programs_at(Some(link.index), &[Hook::Xdp]) {
            sentences.push(format!("Also, {}.", unseen_xdp(&link.name, &program, drops)));
        }
    }
    sentences.join(" ")
}

pub fn show_counts(Status { counts, findings, .. }: Status) {
    let (packets, flows, lost) = (counts.packets, counts.flows, counts.lost);
    console::show_status(&format!(
        "packets {packets}  flows {flows}  findings {findings}  lost {lost}"
    ));
}

/// Such as `cbr0, eth0 and 14 pod interfaces`.
fn interface_list(facts: &Facts) -> String {
    const NAMED: usize = 6;
    let traced = facts
        .links()
        .into_iter()
        .filter(|link| link.up && !matches!(link.kind, LinkKind::Loopback | LinkKind::Dummy));
    let (pods, others): (Vec<_>, Vec<_>) = traced.partition(|link| facts.is_pod_link(link.index));
    let mut names: Vec<_> = others.iter().map(|link| link.name.clone()).collect();
    names.sort();
    if names.len() > NAMED {
        let more = names.split_off(NAMED).len();
        names.push(format!("{more} more"));
    }
    let pods = format!("{} pod interface{}", pods.len(), if pods.len() == 1 { "" } else { "s" });
    if names.is_empty() { pods } else { format!("{} and {pods}", names.join(", ")) }
}

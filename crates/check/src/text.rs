//! The result of `check` as text for a terminal, 100 columns wide.

use std::io::{self, Write};

use tracer_model::{
    record::{OvsDaemon, Probes},
    text::printable,
};
use tracer_output::{list, write_audit};

use super::{
    CheckReport,
    layout::{IpsecCounts, OvsStatus, PodAttachment, PodGroup, TunnelInfo},
};

const WIDTH: usize = 100;

impl CheckReport {
    pub fn write_text(&self, out: &mut impl Write, colour: bool) -> io::Result<()> {
        for (label, lines) in self.rows() {
            let labels = std::iter::once(label).chain(std::iter::repeat(""));
            for (label, text) in labels.zip(lines) {
                write_wrapped(out, &format!("{label:<11}"), &text)?;
            }
        }
        writeln!(out)?;
        write_audit(out, &self.audit, colour)
    }

    fn rows(&self) -> Vec<(&'static str, Vec<String>)> {
        let or_none =
            |lines: Vec<String>| if lines.is_empty() { vec!["none".to_owned()] } else { lines };
        let why_not = |part| {
            let unchecked = self.unchecked.iter().filter(|unchecked| unchecked.part == part);
            unchecked.map(|it| format!("unavailable: {}", it.reason)).collect()
        };
        let proxy = match (&self.proxy, &self.rules) {
            (Some(proxy), _) => {
                format!("{} mode, {}", proxy.mode, counted(proxy.frontends, "service port"))
            }
            (None, Some(_)) => "no rules of kube-proxy".to_owned(),
            (None, None) => "unknown without the rules".to_owned(),
        };
        let rules = self.rules.as_ref().map(|all| {
            or_none(all.iter().map(|it| format!("{} in {}", it.count, it.backend)).collect())
        });
        let conntrack = self.conntrack.map_or("not loaded".to_owned(), |table| {
            format!("{} of {} entries ({}%)", table.entries, table.limit, table.percent())
        });
        let plugins = &self.layout.cni_plugins;
        vec![
            ("node", vec![format!("{}, Linux {}", self.node, self.kernel)]),
            ("cni", Vec::from_iter((!plugins.is_empty()).then(|| plugins.join(", ")))),
            ("pods", or_none(self.layout.pods.iter().map(pods).collect())),
            ("dataplane", self.dataplane.iter().map(ToString::to_string).collect()),
            ("ebpf", self.ebpf.lines()),
            ("ovs", self.layout.ovs.iter().flat_map(ovs).collect()),
            (
                "tunnels",
                or_none(
                    self.layout
                        .tunnels
                        .iter()
                        .map(tunnel)
                        .chain(self.layout.ipsec.iter().map(ipsec))
                        .collect(),
                ),
            ),
            ("proxy", vec![proxy]),
            ("rules", rules.unwrap_or_else(|| why_not("rules"))),
            ("conntrack", vec![conntrack]),
            (
                "probes",
                self.probes
                    .as_ref()
                    .map_or_else(|| why_not("probes"), |it| vec![it.attached.join(", ")]),
            ),
            ("not shown", self.probes.iter().flat_map(hidden).collect()),
        ]
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn pods(group: &PodGroup) -> String {
    match (&group.bridge, list(&group.networks)) {
        (None, _) => match group.attachment {
            PodAttachment::Ovs => format!("{} on Open vSwitch", group.count),
            PodAttachment::Stacked(driver) => format!("{} with {driver}", group.count),
            PodAttachment::Routed | PodAttachment::Bridge => {
                format!("{} routed, on no bridge", group.count)
            }
        },
        (Some(bridge), nets) if nets.is_empty() => {
            format!("{} on the bridge {bridge}", group.count)
        }
        (Some(bridge), nets) => format!("{} on the bridge {bridge} ({nets})", group.count),
    }
}

fn tunnel(tunnel: &TunnelInfo) -> String {
    let title = match tunnel.kind {
        "vxlan" => "VXLAN",
        "geneve" => "Geneve",
        "gre" => "GRE",
        "ipip" => "IP in IP",
        "wireguard" => "WireGuard",
        _ => "IPsec",
    };
    let vni =
        tunnel.vni.filter(|_| !tunnel.external).map_or(String::new(), |vni| format!(" {vni}"));
    let port = tunnel.port.map_or(String::new(), |port| format!(" on UDP port {port}"));
    let more = match (tunnel.peers, tunnel.peers_without_handshake) {
        (Some(peers), Some(silent @ 1..)) => {
            format!("; {}, {silent} with no handshake yet", counted(peers, "peer"))
        }
        (Some(peers), _) => format!("; {}", counted(peers, "peer")),
        (None, _) if tunnel.external => "; each packet brings its remote end".to_owned(),
        (None, _) => String::new(),
    };
    format!("{}: {title}{vni}{port}, MTU {}{more}", tunnel.interface, tunnel.mtu)
}

fn ipsec(IpsecCounts { policies, states }: &IpsecCounts) -> String {
    format!(
        "IPsec: {policies} {}, {}",
        if *policies == 1 { "policy" } else { "policies" },
        counted(*states, "state")
    )
}

fn ovs(ovs: &OvsStatus) -> Vec<String> {
    let daemon = match (ovs.daemon, &ovs.version) {
        (OvsDaemon::Answers, Some(version)) => format!("ovs-vswitchd {version} answers"),
        (OvsDaemon::Answers, None) => "ovs-vswitchd answers".to_owned(),
        (OvsDaemon::NotRunning, _) => "ovs-vswitchd is not running".to_owned(),
        (OvsDaemon::Hung, _) => "ovs-vswitchd does not answer".to_owned(),
        (OvsDaemon::OutOfReach, _) => {
            "ovs-vswitchd's socket was not found, so flows cannot be named; set OVS_RUNDIR"
                .to_owned()
        }
    };
    let mut lines = vec![daemon];
    lines.extend(
        ovs.bridges.iter().map(|(name, ports)| format!("{name}: {}", counted(*ports, "port"))),
    );
    if let (Some(flows), Some(lost)) = (ovs.cached_flows, ovs.lost_upcalls) {
        lines.push(format!(
            "the datapath has {}, and has lost {}",
            counted(flows as usize, "flow"),
            counted(lost as usize, "upcall")
        ));
    }
    if ovs.ovn {
        lines.push("OVN's databases are in reach".to_owned());
    }
    lines
}

/// What the missing probes hide on this node, below each reason.
fn hidden(probes: &Probes) -> Vec<String> {
    let mut lines = Vec::new();
    let mut missing: Vec<_> = probes.missing.iter().filter(|missing| !missing.unused).collect();
    missing.sort_by_key(|missing| &missing.reason);
    for same in missing.chunk_by(|a, b| a.reason == b.reason) {
        lines.push(format!("{}:", same[0].reason));
        lines.extend(same.iter().map(|missing| format!("- {}", missing.hides)));
    }
    lines.dedup();
    lines
}

fn write_wrapped(out: &mut impl Write, lead: &str, text: &str) -> io::Result<()> {
    let hanging = " ".repeat(lead.len());
    let options = textwrap::Options::new(WIDTH)
        .initial_indent(lead)
        .subsequent_indent(&hanging)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    let text = printable(text);
    textwrap::wrap(&text, options).iter().try_for_each(|line| writeln!(out, "{line}"))
}

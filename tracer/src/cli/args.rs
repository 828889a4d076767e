//! The command line.

use std::{net::IpAddr, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueEnum};
use ipnet::IpNet;
use tracer_model::{
    cluster::Target,
    filter::{Filter, UsageError},
    net::Proto,
};

const EXAMPLES: &str = "\
Examples:
  viptrace 10.96.0.10:53           Trace a service by its address
  viptrace svc/web -n shop         Trace a service by its name
  viptrace pod/db-0 --port 5432    Trace a pod's traffic on one port
  viptrace --drops --duration 30s  Show every drop on the node for half a minute
  viptrace top                     See which services fail or are slow
  viptrace watch --dir faults      Wait for a fault, and keep its evidence

Exit status: 0 finished, 1 could not do its job, 2 usage, 3 an error finding under --fail-on-finding.";

/// Shows each packet's way through a Kubernetes node, and says why a connection fails.
#[derive(Debug, Parser)]
#[command(name = "viptrace", version, args_conflicts_with_subcommands = true, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub(super) command: Option<Command>,
    #[command(flatten)]
    pub(super) trace: TraceArgs,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show services, backends and findings on a screen that keeps up to date
    Top(super::top::Args),
    /// Wait for faults on all of the node's traffic, for as long as it takes, and keep their evidence
    #[cfg(live)]
    Watch(super::watch::Args),
    /// List the findings that a watch has kept in its folder
    Findings(super::findings::Args),
    /// Replay captures, joining those of several nodes
    Read(super::read::Args),
    /// Write a report on captures, for an issue or a browser
    Report(super::report::Args),
    /// Copy a capture with its addresses and names replaced
    Anonymize(super::anonymize::Args),
    /// Say what this node is, which probes work on it, and which settings are likely to break services
    #[cfg(live)]
    Check(super::check::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, Args)]
pub struct TraceArgs {
    #[command(flatten)]
    pub filter: FilterArgs,
    /// Trace all traffic
    #[arg(long, help_heading = "Filters")]
    pub all: bool,
    #[command(flatten)]
    pub output: OutputArgs,
    /// Stop after this long, such as 10s, 500ms or 5m
    #[arg(long, value_parser = duration, help_heading = "Tracing")]
    pub duration: Option<Duration>,
    /// Leave out the costliest probes, those that name rules; rules are then inferred
    #[arg(long, help_heading = "Tracing")]
    pub no_rules: bool,
    /// Stop at the first error finding
    #[arg(long, help_heading = "Tracing")]
    pub stop_on_finding: bool,
    #[command(flatten)]
    pub capture: CaptureArgs,
    #[command(flatten)]
    pub cluster: ClusterArgs,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Capture")]
pub struct CaptureArgs {
    /// Also write a capture (pcapng); with -, to standard output, and the results to standard error
    #[arg(short, long, value_name = "FILE")]
    pub write: Option<PathBuf>,
    /// Overwrite the capture's file if it exists
    #[arg(long, requires = "write")]
    pub force: bool,
    /// Keep this many bytes of each packet, up to 4096 [default: its headers, and DNS]
    #[arg(long, value_name = "BYTES", requires = "write", value_parser = snaplen)]
    pub snaplen: Option<u16>,
    /// Start a new file at this size, such as 100M; the older ones get numbers
    #[arg(long, value_name = "SIZE", requires = "write", value_parser = size)]
    pub max_size: Option<u64>,
    /// Keep this many files, and delete the oldest
    #[arg(long, value_name = "N", requires = "max_size", default_value = "10", value_parser = clap::value_parser!(u64).range(2..))]
    pub max_files: u64,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterArgs {
    /// The kubeconfig to read names with [default: $KUBECONFIG, ~/.kube/config, or the pod's account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Filters")]
pub struct FilterArgs {
    /// IP, IP:PORT, [IPv6]:PORT, a CIDR, pod/NAME, svc/NAME or a service's DNS name
    #[arg(value_name = "TARGET", help_heading = None::<&str>)]
    pub(super) targets: Vec<String>,
    /// The namespace of the targets that are names
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// Only flows from this address or network
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = network)]
    src: Vec<IpNet>,
    /// Only flows to this address or network, before or after NAT
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = network)]
    dst: Vec<IpNet>,
    /// Only flows with this port at either end, before or after NAT
    #[arg(long, value_delimiter = ',', value_parser = port)]
    port: Vec<u16>,
    /// Only this protocol: tcp, udp, sctp, icmp, icmpv6 or a number
    #[arg(long, value_delimiter = ',')]
    proto: Vec<Proto>,
    /// Only flows that cross this interface
    #[arg(short, long, value_name = "NAME", value_delimiter = ',')]
    interface: Vec<String>,
    /// Show only packets that are dropped
    #[arg(long)]
    drops: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// The format of the results
    #[arg(short, long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    pub output: Format,
    /// Show every packet and every step
    #[arg(short, long)]
    pub verbose: bool,
    /// Show only findings, their ends and the summary
    #[arg(short, long, conflicts_with = "verbose")]
    pub quiet: bool,
    /// Stop after this many packets
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub count: Option<u64>,
    /// Exit with status 3 if there is an error finding
    #[arg(long)]
    pub fail_on_finding: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

impl FilterArgs {
    pub fn filter(&self) -> Result<Filter, UsageError> {
        let namespace = self.namespace.as_deref();
        let lists = self.targets.iter().map(|text| Target::parse_list(text, namespace));
        let targets: Vec<_> =
            lists.collect::<Result<_, _>>().map_err(|error| UsageError(error.to_string()))?;
        let mut protos = self.proto.clone();
        // Someone who asks for ICMP to an IPv6 address means its ICMP.
        if protos.contains(&Proto::ICMP) && !protos.contains(&Proto::ICMP6) {
            protos.push(Proto::ICMP6);
        }
        Ok(Filter {
            targets: targets.concat(),
            src: self.src.clone(),
            dst: self.dst.clone(),
            ports: self.port.clone(),
            protos,
            interfaces: self
                .interface
                .iter()
                .map(|name| name.trim().split('@').next().unwrap_or(name).to_owned())
                .collect(),
            drops: self.drops,
        })
    }
}

fn network(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    let address =
        text.trim_matches(['[', ']']).parse::<IpAddr>().map(|it| IpNet::from(it.to_canonical()));
    address.or(text.parse::<IpNet>().map(|net| net.trunc())).map_err(|_| {
        "not an address or network such as 192.0.2.7 or 192.0.2.0/24; give names and ports as a TARGET".to_owned()
    })
}

fn port(text: &str) -> Result<u16, String> {
    text.trim()
        .parse()
        .ok()
        .filter(|&port| port != 0)
        .ok_or_else(|| "not a port from 1 to 65535".to_owned())
}

/// As for tcpdump, 0 is as much as can be had.
fn snaplen(text: &str) -> Result<u16, String> {
    const MAX: u16 = 4096;
    match text.trim().parse() {
        Ok(0) => Ok(MAX),
        Ok(bytes @ ..=MAX) => Ok(bytes),
        _ => {
            Err(format!("not a number of bytes up to {MAX}, which is the most that a probe copies"))
        }
    }
}

/// A bare number is bytes. As in Kubernetes, M is a million and Mi is 2^20.
pub(super) fn size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = match text[number.len()..].trim_end_matches('b') {
        "" => Some(1),
        "k" => Some(1000),
        "m" => Some(1_000_000),
        "g" => Some(1_000_000_000),
        "ki" => Some(1 << 10),
        "mi" => Some(1 << 20),
        "gi" => Some(1 << 30),
        _ => None,
    };
    let bytes =
        number.trim().parse::<f64>().ok().zip(unit).map(|(number, unit)| number * f64::from(unit));
    let bytes = bytes.filter(|bytes| (16e3..1e18).contains(bytes));
    bytes
        .map(|bytes| bytes as u64)
        .ok_or_else(|| "not a size of 16k or more, such as 500k, 100M or 1Gi".to_owned())
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let spelt = || text.parse::<jiff::SignedDuration>().ok()?.try_into().ok();
    let duration = seconds.or_else(spelt).filter(|duration: &Duration| !duration.is_zero());
    duration.ok_or_else(|| "not a length of time such as 10s, 500ms, 5m or 1h30m".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (text, millis) in [
            ("10s", 10_000),
            ("10", 10_000),
            ("1.5s", 1500),
            (" 500MS", 500),
            ("1m30s", 90_000),
            ("2 min", 120_000),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "0", "-1s", "soon", "1e99", "nan"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in
            [("20000", 20_000), ("100M", 100_000_000), ("1.5 GB", 1_500_000_000), ("64KiB", 65_536)]
        {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in ["", "100", "-1M", "big", "1e99", "10 furlongs", "1,5M"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_network_loses_its_host_bits() {
        for (text, net) in [
            ("192.0.2.7/24", "192.0.2.0/24"),
            (" 192.0.2.7", "192.0.2.7/32"),
            ("[2001:db8::1]", "2001:db8::1/128"),
        ] {
            assert_eq!(network(text).map(|net| net.to_string()).as_deref(), Ok(net));
        }
        assert!(network("192.0.2.300").is_err());
    }

    #[test]
    fn the_arguments_are_consistent() {
        <Cli as clap::CommandFactory>::command().debug_assert();
    }
}

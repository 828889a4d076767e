//! The groups of options that several commands, and the kubectl plugin, share.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use tracer_terminal::results::{OutputFormat, OutputStyle};

pub use super::filter::FilterArgs;

#[derive(Debug, Args)]
pub struct TraceArgs {
    #[command(flatten)]
    pub filter: FilterArgs,
    /// Trace all traffic
    #[arg(long, help_heading = "Tracing")]
    pub all: bool,
    #[command(flatten)]
    pub output: OutputArgs,
    /// Stop after this long, such as 10s, 500ms or 5m
    #[arg(long, value_parser = duration, help_heading = "Tracing")]
    pub duration: Option<Duration>,
    /// Leave out the costliest probes, those that name rules; rules are then inferred
    #[arg(long, help_heading = "Tracing")]
    pub no_rules: bool,
    /// Show the kernel's stack at each drop
    #[arg(long, help_heading = "Tracing")]
    pub stack: bool,
    /// Also show when a packet reaches a kernel function that matches, such as 'ip_forward*'; up to 256 of them
    #[arg(long, value_name = "GLOB", value_delimiter = ',', help_heading = "Tracing")]
    pub probe: Vec<String>,
    #[command(flatten)]
    pub kernel: KernelArgs,
    /// The kubectl plugin's file of what the names stand for
    #[arg(long = "meanings", value_name = "FILE", hide = true)]
    pub resolved_targets: Option<PathBuf>,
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
    #[arg(short, long, value_name = "BYTES", requires = "write", value_parser = snaplen)]
    pub snaplen: Option<u16>,
    /// Start a new file at this size, such as 100M; the older ones get numbers
    #[arg(long, value_name = "SIZE", requires = "write", value_parser = size)]
    pub max_size: Option<u64>,
    /// Keep this many files, and delete the oldest
    #[arg(long, value_name = "N", requires = "max_size", default_value = "10", value_parser = clap::value_parser!(u64).range(2..))]
    pub max_files: u64,
}

/// `-w`, for a command whose capture is written once, at its end.
#[derive(Debug, Args)]
pub struct SnapshotArgs {
    /// Also write a capture with the whole snapshot, for `viptrace why -r`; with -, to standard output
    #[arg(short, long, value_name = "FILE")]
    pub write: Option<PathBuf>,
    /// Overwrite that file if it exists
    #[arg(long, requires = "write")]
    pub force: bool,
}

impl SnapshotArgs {
    pub fn capture(&self) -> CaptureArgs {
        CaptureArgs {
            write: self.write.clone(),
            force: self.force,
            snaplen: None,
            max_size: None,
            max_files: 0,
        }
    }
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

#[derive(Debug, Args)]
pub struct KernelArgs {
    /// The kernel's types, for one that was built without them: a BTF file, or a vmlinux that has some
    #[arg(long, value_name = "FILE", help_heading = "Tracing")]
    pub btf: Option<PathBuf>,
}

#[cfg(live)]
impl KernelArgs {
    pub(super) fn apply(&self) -> anyhow::Result<()> {
        self.btf.as_deref().map_or(Ok(()), tracer_collect::use_btf)
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// The format of the results
    #[arg(short, long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    pub output: OutputFormat,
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

impl OutputArgs {
    pub fn style(&self) -> OutputStyle {
        OutputStyle { format: self.output, verbose: self.verbose, quiet: self.quiet }
    }
}

/// As for tcpdump, 0 is as much as can be had.
pub(super) fn snaplen(text: &str) -> Result<u16, String> {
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
}

//! `viptrace watch`.

use std::{
    io,
    net::{Ipv6Addr, SocketAddr, ToSocketAddrs},
    ops::ControlFlow,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use tracer_analysis::NodeId;
use tracer_collect::live::{self, TraceRequest};
use tracer_kube::EventRecorder;
use tracer_model::record::Record;
use tracer_terminal::{
    console, live_output,
    results::{OutputFormat, OutputStyle},
    status::StatusLine,
};
use tracer_watch::live::{
    CaptureSaver, EventPublisher, FindingSinks, Folder, Metrics, WallClockOutput, Watch,
};

use super::{
    args::{ClusterArgs, FilterArgs, KernelArgs, duration, size},
    exit::Exit,
};

#[derive(Debug, clap::Args)]
#[command(mut_arg("drops", |arg| arg.hide(true)))]
pub(super) struct Args {
    #[command(flatten)]
    filter: FilterArgs,
    /// The format of the results
    #[arg(
        short,
        long,
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true,
        help_heading = "Output"
    )]
    output: OutputFormat,
    /// Keep a small capture of each finding in this folder
    #[arg(long, help_heading = "Output")]
    dir: Option<PathBuf>,
    /// The most that the folder may hold; the oldest captures make room
    #[arg(long, value_name = "SIZE", default_value = "100M", requires = "dir", value_parser = size, help_heading = "Output")]
    max_size: u64,
    /// Serve Prometheus metrics at /metrics and health at /healthz, on an address such as 127.0.0.1:9753 or :9753
    #[arg(long, value_name = "ADDRESS", value_parser = listening_address, help_heading = "Output")]
    metrics: Option<SocketAddr>,
    /// Write each finding as a Kubernetes Event on its service or pod
    #[arg(long, help_heading = "Output")]
    events: bool,
    /// Stop after this long, such as 30m or 12h
    #[arg(long, value_parser = duration, help_heading = "Tracing")]
    duration: Option<Duration>,
    /// Never attach the probe that names rules; rules are then always inferred
    #[arg(long, help_heading = "Tracing")]
    no_rules: bool,
    #[command(flatten)]
    kernel: KernelArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(super) fn run(args: &Args) -> Result<Exit> {
    let request = TraceRequest {
        filter: args.filter.filter()?,
        probes: tracer_collect::ProbeOptions {
            no_rules: args.no_rules,
            is_watch: true,
            ..Default::default()
        },
        duration: args.duration,
        kubeconfig: args.cluster.kubeconfig.clone(),
        context: args.cluster.context.clone(),
        output_read_within: Some(console::is_reader_active),
        ..TraceRequest::default()
    };
    live::require_privileges()?;
    args.kernel.apply()?;
    let mut watch = Watch::new(&request, sinks(args)?);
    live::trace(&request, Arc::new(|line| console::tell(&line)), |record| {
        match (&record, watch.driver().facts(NodeId::default())) {
            (Record::Start(start), Some(facts)) => StatusLine::default().start(start, facts),
            (Record::Tick(_), _) if console::is_stdout_closed() => {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            (Record::Tick(_), _) => console::failure()?,
            _ => {}
        }
        watch.record(&record).map(ControlFlow::Continue)
    })?;
    console::drain(false)?;
    Ok(Exit::Finished)
}

fn sinks(args: &Args) -> Result<FindingSinks> {
    let style = OutputStyle { format: args.output, verbose: false, quiet: true };
    let metrics = args.metrics.map(|address| {
        Metrics::serve(address)
            .with_context(|| format!("cannot listen on {address}; give --metrics another address"))
    });
    let publisher = args.events.then(|| {
        let ClusterArgs { kubeconfig, context } = &args.cluster;
        let node = tracer_collect::host_name();
        let events = EventRecorder::start(kubeconfig.clone(), context.clone(), node, |line| {
            console::tell(&line)
        });
        events.map(EventPublisher::new).context("--events needs the API server")
    });
    let saver = |dir: &PathBuf| {
        Folder::open(dir, args.max_size).map(|folder| CaptureSaver::new(folder, console::tell))
    };
    // SAFETY: ignoring a signal runs no code. A write over `ulimit -f` then fails as on a full disk.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    Ok(FindingSinks {
        terminal: WallClockOutput::new(live_output::open(style, None)),
        metrics: metrics.transpose()?,
        publisher: publisher.transpose()?,
        saver: args.dir.as_ref().map(saver).transpose()?,
    })
}

/// As for Prometheus' own programs, `:PORT` is every address. A bare port is the loopback's.
fn listening_address(text: &str) -> Result<SocketAddr, String> {
    let text = text
        .trim()
        .trim_start_matches("http://")
        .trim_end_matches("/metrics")
        .trim_end_matches('/');
    let address = match (text.parse(), text.strip_prefix(':').map(str::parse)) {
        (Ok(port), _) => Some(SocketAddr::from(([127, 0, 0, 1], port))),
        (_, Some(Ok(port))) => Some(SocketAddr::from((Ipv6Addr::UNSPECIFIED, port))),
        _ => text.to_socket_addrs().ok().and_then(|all| all.min()).or_else(|| {
            // Kubernetes puts a pod's IPv6 address into an argument without brackets.
            let (address, port) = text.rsplit_once(':')?;
            Some(SocketAddr::new(address.parse().ok()?, port.parse().ok()?))
        }),
    };
    let advice = "not an address with a port, such as 127.0.0.1:9753, [::1]:9753 or :9753";
    address.filter(|address| address.port() != 0).ok_or_else(|| advice.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_to_listen_on_is_read_as_people_type_it() {
        for (text, address) in [
            ("9753", "127.0.0.1:9753"),
            (":9753", "[::]:9753"),
            (" 192.0.2.7:80 ", "192.0.2.7:80"),
            ("[2001:db8::1]:80", "[2001:db8::1]:80"),
            ("2001:db8::1:80", "[2001:db8::1]:80"),
            ("http://127.0.0.1:9753/metrics", "127.0.0.1:9753"),
        ] {
            assert_eq!(listening_address(text).map(|it| it.to_string()).as_deref(), Ok(address));
        }
        for text in ["", "192.0.2.7", ":0", ":65536", "192.0.2.7:"] {
            assert!(listening_address(text).is_err(), "{text}");
        }
    }
}

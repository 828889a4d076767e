//! viptrace's command line on a node.

use tracer_model::{cluster::Target, filter::Filter};

use crate::args::Args;

/// `--count` and the output's form are not passed on: they apply to the merged trace.
pub(super) fn arguments(args: &Args, filter: &Filter, targets: &[Target]) -> Vec<String> {
    fn each<'a>(flag: &'a str, values: &'a [impl ToString]) -> impl Iterator<Item = String> {
        values.iter().map(move |value| format!("{flag}{}", value.to_string()))
    }
    let switches =
        [("--drops", filter.drops), ("--all", args.trace.all), ("--no-rules", args.trace.no_rules)];
    each("", targets)
        .chain(each("--src=", &filter.src))
        .chain(each("--dst=", &filter.dst))
        .chain(each("--port=", &filter.ports))
        .chain(each("--proto=", &filter.protos))
        .chain(each("--interface=", &filter.interfaces))
        .chain(switches.into_iter().filter(|(_, on)| *on).map(|(flag, _)| flag.to_owned()))
        .chain([format!("--duration={}", args.duration().as_secs_f64())])
        .chain(args.trace.capture.snaplen.map(|bytes| format!("--snaplen={bytes}")))
        .collect()
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::args::Cli;

    #[test]
    fn the_node_gets_the_same_filter() {
        let line = "x [fd00::1]:53 --src 10.0.0.0/8 --dst ::1 --port 1,2 --proto udp,47 -i eth0 --drops \
                    --no-rules --duration 1500ms";
        let here = Cli::parse_from(line.split(' ')).args;
        let filter = here.trace.filter.filter().unwrap();
        let words = arguments(&here, &filter, &filter.targets);
        let there = Cli::parse_from(["x".to_owned()].into_iter().chain(words)).args;
        assert_eq!(there.trace.filter.filter().unwrap().describe(), filter.describe());
        assert_eq!((there.trace.no_rules, there.duration()), (true, here.duration()));
    }
}

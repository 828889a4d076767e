//! viptrace's command line on a node.

use tracer_model::{
    cluster::{Group, Members, Target},
    filter::{Filter, Lists},
};

use crate::{args::Args, pod::remote::RESOLVED_TARGETS_FILE};

/// `addresses` stand for the targets that are no names. `--count` and the output's form are not passed on: they
/// apply to the merged trace.
pub(super) fn arguments(args: &Args, filter: &Filter, addresses: &[Target]) -> Vec<String> {
    let trace = &args.trace;
    let mut words: Vec<_> = each("", addresses).collect();
    words.extend(filter.targets.iter().filter(|target| target.is_name()).map(|name| match name {
        Target::Group(Group { members: Members::Labelled(selector), .. }) => {
            format!("--selector={selector}")
        }
        name => name.to_string(),
    }));
    if filter.has_names() {
        words.extend(trace.filter.namespace().map(|namespace| format!("--namespace={namespace}")));
        words.push(format!("--meanings={RESOLVED_TARGETS_FILE}"));
    }
    words.extend(lists(&filter.only, "").into_iter().chain(lists(&filter.except, "!")));
    words.extend(filter.expression.iter().map(|it| format!("--filter={}", it.text)));
    let flags = [
        ("--drops", filter.drops),
        ("--all", trace.all),
        ("--no-rules", trace.no_rules),
        ("--stack", trace.stack),
    ];
    words.extend(flags.into_iter().filter(|(_, on)| *on).map(|(flag, _)| flag.to_owned()));
    words.extend(each("--probe=", &trace.probe));
    words.push(format!("--duration={}", args.duration().as_secs_f64()));
    words.extend(trace.capture.snaplen.map(|bytes| format!("--snaplen={bytes}")));
    words
}

fn lists(Lists { src, dst, ports, protos, interfaces }: &Lists, mark: &str) -> Vec<String> {
    let [to_src, to_dst, to_port, to_proto, to_interface] =
        ["src", "dst", "port", "proto", "interface"].map(|it| format!("--{it}={mark}"));
    each(&to_src, src)
        .chain(each(&to_dst, dst))
        .chain(each(&to_port, ports))
        .chain(each(&to_proto, protos))
        .chain(each(&to_interface, interfaces))
        .collect()
}

fn each<'a>(flag: &'a str, values: &'a [impl ToString]) -> impl Iterator<Item = String> {
    values.iter().map(move |value| format!("{flag}{}", value.to_string()))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::args::PluginCli;

    #[test]
    fn the_node_gets_the_same_filter() {
        let line = "x [fd00::1]:53 deploy/web -l app=db -n shop --src 10.0.0.0/8,pod/cart --dst ::1,!svc/dns --port 1,5-9,!7 \
                    --proto udp,47 -i eth0 --drops \
                    --no-rules --duration 1500ms";
        let here = PluginCli::parse_from(line.split(' ')).args;
        let filter = here.trace.filter.filter().unwrap();
        let words = arguments(&here, &filter, &filter.targets[..1]);
        let there = PluginCli::parse_from(["x".to_owned()].into_iter().chain(words)).args;
        assert_eq!(there.trace.filter.filter().unwrap(), filter);
        assert_eq!((there.trace.no_rules, there.duration()), (true, here.duration()));
    }
}

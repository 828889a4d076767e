//! The options that say which flows are wanted.

use clap::Args;
use tracer_model::{
    cluster::{Group, Members, Target},
    filter::{Filter, Host, Lists, UsageError},
    net::Proto,
};
use tracer_terminal::console;

use super::tcpdump::TcpdumpWords;
use crate::expression;

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Filters (put ! before a value to leave it out)")]
pub struct FilterArgs {
    /// IP, IP:PORT, a CIDR, pod/NAME, svc/NAME, deploy/NAME, sts/NAME, ds/NAME, ns/NAME, a service's DNS name, or a
    /// pcap expression
    #[arg(value_name = "TARGET", help_heading = None::<&str>)]
    pub(super) targets: Vec<String>,
    /// The namespace of the targets that are names
    #[arg(short, long, num_args = 0..=1, default_missing_value = super::tcpdump::NO_VALUE, overrides_with = "namespace")]
    namespace: Option<String>,
    /// Trace the pods with these labels, such as app=web
    #[arg(short = 'l', long)]
    selector: Vec<String>,
    /// Only flows with a packet that matches this pcap expression, such as 'tcp port 80'
    #[arg(short = 'f', long = "filter", value_name = "EXPRESSION")]
    expression: Option<String>,
    /// Only flows from this address, network or name
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    src: Vec<String>,
    /// Only flows to this address, network or name, before or after NAT
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    dst: Vec<String>,
    /// Only flows with this port, or one in a range such as 8000-8999, at either end, before or after NAT
    #[arg(long, value_delimiter = ',')]
    port: Vec<String>,
    /// Only this protocol: tcp, udp, sctp, icmp, icmpv6 or a number
    #[arg(long, value_delimiter = ',')]
    proto: Vec<String>,
    /// Only flows that cross this interface; any is all of them
    #[arg(short, long, value_name = "NAME", value_delimiter = ',')]
    interface: Vec<String>,
    /// Show only packets that are dropped
    #[arg(long)]
    drops: bool,
}

impl FilterArgs {
    fn words(&self) -> TcpdumpWords {
        // clap does not say how a value was given.
        let is_apart = |value: &str| {
            std::env::args_os().any(|word| word.to_string_lossy().rsplit('=').next() == Some(value))
        };
        let is_joined = !self.namespace.as_deref().is_some_and(is_apart);
        TcpdumpWords::sort(&self.targets, self.namespace.as_deref(), is_joined)
    }

    /// The value of `-n`, unless that was tcpdump's.
    pub fn namespace(&self) -> Option<String> {
        self.words().namespace.map(|it| it.trim().to_lowercase())
    }

    /// Whether `-i any` was given, which alone asks for all traffic.
    pub fn takes_any_interface(&self) -> bool {
        self.interface.iter().chain(&self.words().interface).any(|name| is_any(name))
    }

    /// The filter, after a word about a `-n` that changes nothing.
    pub fn filter(&self) -> Result<Filter, UsageError> {
        let filter = self.parse()?;
        if let Some(namespace) = self.namespace().filter(|_| !filter.has_names()) {
            console::tell(&format!(
                "-n {namespace} only says where names are, and narrows nothing here. For its pods, give ns/{namespace}."
            ));
        }
        Ok(filter)
    }

    pub fn parse(&self) -> Result<Filter, UsageError> {
        let usage = |error: tracer_model::cluster::TargetError| UsageError(error.to_string());
        let words = self.words();
        let namespace =
            words.namespace.as_deref().map(Target::namespace).transpose().map_err(usage)?;
        let mut filter = Filter { drops: self.drops, ..Filter::default() };
        for text in &words.targets {
            filter.targets.extend(Target::parse_list(text, namespace.as_deref()).map_err(usage)?);
        }
        for text in &self.selector {
            let members = Members::Labelled(text.parse().map_err(usage)?);
            filter.targets.push(Target::Group(Group {
                namespace: namespace.clone(),
                members,
                port: None,
            }));
        }
        let expression = match (&self.expression, words.expression) {
            (Some(given), Some(typed)) => Some(format!("({given}) and ({typed})")),
            (given, typed) => given.clone().or(typed),
        };
        filter.expression = expression.as_deref().map(expression::compile).transpose()?;

        let host = |text: &str| Host::parse(text, namespace.as_deref());
        let interfaces: Vec<_> = self.interface.iter().chain(&words.interface).cloned().collect();
        sort(&mut filter, "--src", &self.src, host, |lists| &mut lists.src)?;
        sort(&mut filter, "--dst", &self.dst, host, |lists| &mut lists.dst)?;
        sort(
            &mut filter,
            "--port",
            &self.port,
            |text| Ok(vec![text.parse()?]),
            |lists| &mut lists.ports,
        )?;
        sort(&mut filter, "--proto", &self.proto, protos, |lists| &mut lists.protos)?;
        sort(&mut filter, "--interface", &interfaces, interface, |lists| &mut lists.interfaces)?;
        if self.takes_any_interface() {
            filter.only.interfaces.clear();
        }
        match filter.conflict() {
            Some(why) => Err(UsageError(format!("no packet can match: {why}"))),
            None => Ok(filter),
        }
    }
}

/// Puts each of an option's values among those that are wanted, or those that are left out.
fn sort<T: PartialEq>(
    filter: &mut Filter,
    option: &str,
    texts: &[String],
    parse: impl Fn(&str) -> Result<Vec<T>, String>,
    list: impl Fn(&mut Lists) -> &mut Vec<T>,
) -> Result<(), UsageError> {
    for text in texts {
        // A shell may need a backslash before the mark, and leaves it there inside quotes.
        let negated =
            ["!", "\\!", "not "].into_iter().find_map(|mark| text.trim().strip_prefix(mark));
        let values = parse(negated.unwrap_or(text))
            .map_err(|why| UsageError(format!("{option} {text}: {why}")))?;
        let list = list(if negated.is_some() { &mut filter.except } else { &mut filter.only });
        for value in values {
            if !list.contains(&value) {
                list.push(value);
            }
        }
    }
    Ok(())
}

/// Someone who asks for ICMP to an IPv6 address means its ICMP.
fn protos(text: &str) -> Result<Vec<Proto>, String> {
    Ok(match text.parse()? {
        Proto::ICMP => vec![Proto::ICMP, Proto::ICMP6],
        other => vec![other],
    })
}

/// `ip link` shows a veth as `NAME@if7`.
fn interface(text: &str) -> Result<Vec<String>, String> {
    Ok(vec![text.trim().split('@').next().unwrap_or(text).to_owned()])
}

fn is_any(interface: &str) -> bool {
    interface.trim().eq_ignore_ascii_case("any")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::cli::Cli;

    fn described(line: &str) -> Result<String, String> {
        let cli = Cli::try_parse_from(["viptrace"].into_iter().chain(line.split(' ')))
            .map_err(|it| it.to_string())?;
        cli.trace.filter.parse().map(|filter| filter.describe()).map_err(|error| error.0)
    }

    #[test]
    fn filters_are_read_as_people_type_them() {
        for (line, meaning) in [
            ("-n 10.96.0.80 --port 80", "10.96.0.80 with port 80"),
            (
                "-nn -i any --port 8000-8999,!8080",
                "all traffic with port 8000-8999 not with port 8080",
            ),
            ("-n -i any 10.96.0.80", "10.96.0.80"),
            ("-ni any svc/web", "svc/web"),
            ("-n ni svc/web", "svc/ni/web"),
            (
                "--src pod/cart --dst !svc/dns -n shop",
                "all traffic from pod/shop/cart not to svc/shop/dns",
            ),
            ("--proto !icmp -i !lo", "all traffic not over icmp, icmpv6 not through lo"),
            (
                "deployment/web sts/data/db:5432 ns/shop -n shop",
                "deploy/shop/web, sts/data/db:5432, ns/shop",
            ),
            ("-l app=web,tier!=db -n shop", "-l 'app=web,tier!=db' -n shop"),
            ("http://web.shop/find?ids=1,2&x=a,b", "svc/shop/web"),
            ("http://web.shop/tiles/1,2,https://10.0.0.1/,db", "svc/shop/web, 10.0.0.1, db"),
            ("host -n shop", "shop/host"),
        ] {
            assert_eq!(described(line).as_deref(), Ok(meaning), "{line}");
        }
    }

    #[test]
    fn a_filter_that_cannot_match_is_refused() {
        for (line, why) in [
            ("--proto icmp --port 80", "icmp has no ports"),
            ("10.0.0.1:80 --proto 47", "47 has no ports"),
            ("--src 10.0.0.1 --dst fd00::1", "IPv4 only"),
            ("10.0.0.1 --proto icmpv6", "IPv4 only"),
            ("--port 80 --port !1-1024", "every value of --port"),
            ("--src 10.1.0.0/16,!10.0.0.0/8", "every value of --src"),
        ] {
            assert!(described(line).is_err_and(|error| error.contains(why)), "{line}");
        }
        for line in
            ["--proto icmp,tcp --port 80", "10.0.0.1 fd00::1 --src fd00::2", "--port 1-1024,!80"]
        {
            assert!(described(line).is_ok(), "{line}");
        }
    }
}

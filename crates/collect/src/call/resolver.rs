//! Looks a name up as a pod's C library would: in its hosts file, and then by its `resolv.conf`.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use resolv_conf::Config;
use tracer_model::{
    filter::UsageError,
    net::{Endpoint, Proto},
    packet::{Dns, Rcode},
    record::{CallPurpose, OwnCall},
};

use super::{Caller, PlannedCall, exchange::Request};

/// glibc's `MAXNS`, and the most search domains that Kubernetes allows.
const MAX_NAMESERVERS: usize = 3;
const MAX_SEARCH: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LookupSource {
    HostsFile,
    /// With the name that was answered, after its search domain.
    Dns(String),
}

#[derive(Debug, Default)]
pub struct Lookup {
    pub found: Option<(IpAddr, LookupSource)>,
    pub calls: Vec<OwnCall>,
}

impl Caller {
    /// `families` says for each that the caller has, in the order of preference, whether it is IPv6.
    pub fn look_up(&self, name: &str, families: &[bool]) -> Result<Lookup> {
        if !self.identity.has_files() {
            bail!(UsageError(format!(
                "no process runs in the pod, so it has no resolv.conf to look {name} up by; give svc/NAME or an address"
            )));
        }
        let hosts = self.identity.read_file("etc/hosts").unwrap_or_default();
        if let Some(address) = in_hosts(&String::from_utf8_lossy(&hosts), name, families) {
            return Ok(Lookup {
                found: Some((address, LookupSource::HostsFile)),
                calls: Vec::new(),
            });
        }
        let config = self.resolv_conf()?;
        let mut servers: Vec<IpAddr> =
            config.nameservers.iter().take(MAX_NAMESERVERS).map(Into::into).collect();
        ensure!(
            !servers.is_empty(),
            "the pod's /etc/resolv.conf names no nameserver; see its dnsPolicy, or give an address"
        );
        let mut lookup = Lookup::default();
        for candidate in candidates(name, &config) {
            // A server that is silent or fails is not asked again, which bounds the time.
            while let Some(&server) = servers.first() {
                let answers = self.ask(server, &candidate, families, &mut lookup.calls)?;
                if let Some(address) = answers.iter().flatten().find_map(|it| it.answers.first()) {
                    lookup.found = Some((*address, LookupSource::Dns(candidate)));
                    return Ok(lookup);
                }
                if answers.iter().all(|it| {
                    it.as_ref().is_some_and(|it| !it.rcode.is_some_and(Rcode::is_failure))
                }) {
                    break;
                }
                servers.remove(0);
            }
        }
        Ok(lookup)
    }

    fn ask(
        &self,
        server: IpAddr,
        name: &str,
        families: &[bool],
        calls: &mut Vec<OwnCall>,
    ) -> Result<Vec<Option<Dns>>> {
        let to = Endpoint::new(server, Dns::PORT, Proto::UDP);
        let call = PlannedCall { to, purpose: CallPurpose::Lookup, is_full_size: false };
        let queries = families.iter().map(|&ipv6| Ok((call, Request::query(name, ipv6)?)));
        let (made, answers): (Vec<_>, _) =
            self.exchange(&queries.collect::<Result<Vec<_>>>()?)?.into_iter().unzip();
        calls.extend(made);
        Ok(answers)
    }

    /// Like the C library, it passes over a line that it does not understand.
    fn resolv_conf(&self) -> Result<Config> {
        let text = self.identity.read_file("etc/resolv.conf");
        Ok(Config::parse_with_errors(
            &text.context("cannot read the pod's /etc/resolv.conf; give an address")?,
        )
        .0)
    }

    /// A name that the cluster's DNS answers by itself, with no upstream server that may be slow or out of reach.
    pub(super) fn api_server_name(&self) -> String {
        let config = self.resolv_conf().unwrap_or_default();
        let domain = config.get_last_search_or_domain().find(|it| it.starts_with("svc."));
        format!(
            "kubernetes.default.{}",
            domain.map_or("svc.cluster.local", |it| it.trim_end_matches('.'))
        )
    }
}

fn in_hosts(hosts: &str, name: &str, families: &[bool]) -> Option<IpAddr> {
    let entry = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address: IpAddr = words.next()?.parse().ok()?;
        words.any(|it| it.eq_ignore_ascii_case(name.trim_end_matches('.'))).then_some(address)
    };
    families
        .iter()
        .find_map(|&ipv6| hosts.lines().filter_map(entry).find(|it| it.is_ipv6() == ipv6))
}

/// `res_search`: a name with fewer than `ndots` dots is tried under each search domain before it is tried as it is.
fn candidates(name: &str, config: &Config) -> Vec<String> {
    if let Some(absolute) = name.strip_suffix('.') {
        return vec![absolute.to_owned()];
    }
    let domains =
        config.get_last_search_or_domain().take(MAX_SEARCH).map(|it| it.trim_end_matches('.'));
    let mut all: Vec<_> =
        domains.filter(|it| !it.is_empty()).map(|it| format!("{name}.{it}")).collect();
    let is_tried_first = name.matches('.').count() >= config.ndots as usize;
    all.insert(if is_tried_first { 0 } else { all.len() }, name.to_owned());
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ndots_decides_when_a_name_is_tried_as_it_is() {
        let config = Config::parse("search shop.svc.test svc.test.\noptions ndots:2\n").unwrap();
        assert_eq!(
            candidates("db.data", &config),
            ["db.data.shop.svc.test", "db.data.svc.test", "db.data"]
        );
        assert_eq!(
            candidates("a.b.c", &config),
            ["a.b.c", "a.b.c.shop.svc.test", "a.b.c.svc.test"]
        );
        assert_eq!(candidates("db.", &config), ["db"]);
    }

    #[test]
    fn a_hosts_file_is_read_as_people_write_it() {
        let hosts = "# 10.0.0.9 db\r\nfd00::5\tDB\n  10.0.0.5 cache db # 10.0.0.6 web\nbroken db\n";
        let found =
            |name, families: &[bool]| in_hosts(hosts, name, families).map(|it| it.to_string());
        assert_eq!(found("db", &[false, true]).as_deref(), Some("10.0.0.5"));
        assert_eq!(found("db.", &[true]).as_deref(), Some("fd00::5"));
        assert_eq!(found("web", &[false]), None);
    }
}

//! Fetches iptables-legacy tables, with the socket options `IPT_SO_GET_INFO` and `IPT_SO_GET_ENTRIES`.

use std::{fs, io};

use tracer_model::rule::Backend;
use tracer_netfilter::{
    Handle, NfTable,
    decode::{Extensions, LegacyInfo, legacy_table},
};

use super::{error::RulesetError, interval::ReadInterval, sockopt};

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const NAME_LEN: usize = 32;
/// The size of `struct ipt_get_entries` before its entries.
const ENTRIES_HEADER: usize = 40;
/// How often to start again when a table is replaced between the two calls.
const ATTEMPTS: usize = 5;

/// What tells whether the kernel's table is still the one that was decoded.
pub(super) struct LegacyTableVersion {
    info: LegacyInfo,
    fingerprint: u64,
    interval: ReadInterval,
}

#[derive(Default)]
pub(super) struct LegacyReader {
    pub tables: Vec<LegacyTableVersion>,
}

impl LegacyReader {
    /// Brings `decoded` up to date, and says whether anything changed.
    pub(super) fn refresh(
        &mut self,
        decoded: &mut Vec<NfTable>,
        extensions: &mut Extensions<'_>,
    ) -> Result<bool, RulesetError> {
        let mut changed = false;
        let listed = listed().map_err(RulesetError::while_trying("list iptables-legacy tables"))?;
        for (name, ipv6) in &listed {
            changed |= self
                .update(name, *ipv6, decoded, extensions)
                .map_err(RulesetError::while_trying("read iptables-legacy rules"))?;
        }
        let before = self.tables.len();
        self.tables.retain(|old| listed.iter().any(|(name, ipv6)| old.is_named(name, *ipv6)));
        decoded.retain(|table| self.tables.iter().any(|version| version.is(table)));
        Ok(changed || self.tables.len() != before)
    }

    fn update(
        &mut self,
        name: &str,
        ipv6: bool,
        decoded: &mut Vec<NfTable>,
        extensions: &mut Extensions<'_>,
    ) -> io::Result<bool> {
        if let Some(at) = self.tables.iter().position(|old| old.is_named(name, ipv6)) {
            if !self.tables[at].changed()? {
                return Ok(false);
            }
            // Never hold the old table and the new blob at once.
            let old = self.tables.remove(at);
            decoded.retain(|table| !old.is(table));
        }
        let (info, blob) = fetch(name, ipv6)?;
        let (fingerprint, mut interval) = (info.fingerprint(&blob), ReadInterval::default());
        interval.note_read(blob.len());
        decoded.push(legacy_table(&info, blob, extensions));
        self.tables.push(LegacyTableVersion { info, fingerprint, interval });
        Ok(true)
    }
}

impl LegacyTableVersion {
    pub(super) fn is(&self, table: &NfTable) -> bool {
        (table.backend, table.family) == (Backend::IptablesLegacy, self.info.family())
            && table.name == self.info.name
    }

    fn is_named(&self, name: &str, ipv6: bool) -> bool {
        self.info.name == name && self.info.ipv6 == ipv6
    }

    /// A new policy or endpoint may leave the size as it was, so the contents count too.
    fn changed(&mut self) -> io::Result<bool> {
        if info(&self.info.name, self.info.ipv6)? != self.info {
            return Ok(true);
        }
        if !self.interval.is_due() {
            return Ok(false);
        }
        self.interval.note_read(self.info.size);
        Ok(self.unchanged_blob()?.is_none())
    }

    fn unchanged_blob(&self) -> io::Result<Option<Vec<u8>>> {
        let (info, blob) = fetch(&self.info.name, self.info.ipv6)?;
        Ok((info.fingerprint(&blob) == self.fingerprint).then_some(blob))
    }

    /// The bytes that reading its counters copies.
    pub(super) fn size(&self) -> usize {
        self.info.size
    }

    /// The counters as they are now. `None` if the table has changed.
    pub(super) fn counters(&self) -> Option<impl Fn(Handle) -> u64> {
        let blob = self.unchanged_blob().ok()??;
        Some(move |rule| self.info.packets(&blob, rule))
    }
}

/// The tables that exist. Asking for any other would create it, and load its module.
fn listed() -> io::Result<Vec<(String, bool)>> {
    let mut tables = Vec::new();
    for (file, ipv6) in [("ip_tables_names", false), ("ip6_tables_names", true)] {
        match fs::read_to_string(format!("/proc/thread-self/net/{file}")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            names => tables.extend(names?.lines().map(|name| (name.to_owned(), ipv6))),
        }
    }
    Ok(tables)
}

fn named_buffer(name: &str, len: usize) -> Vec<u8> {
    let mut buffer = vec![0; len];
    let name = &name.as_bytes()[..name.len().min(NAME_LEN - 1)];
    buffer[..name.len()].copy_from_slice(name);
    buffer
}

fn info(name: &str, ipv6: bool) -> io::Result<LegacyInfo> {
    let mut buffer = named_buffer(name, LegacyInfo::LEN);
    sockopt::query(ipv6, GET_INFO, &mut buffer)?;
    Ok(LegacyInfo::decode(&buffer, ipv6))
}

fn fetch(name: &str, ipv6: bool) -> io::Result<(LegacyInfo, Vec<u8>)> {
    for _ in 0..ATTEMPTS {
        let info = info(name, ipv6)?;
        let mut buffer = named_buffer(name, ENTRIES_HEADER + info.size);
        buffer[NAME_LEN..NAME_LEN + 4].copy_from_slice(&(info.size as u32).to_ne_bytes());
        match sockopt::query(ipv6, GET_ENTRIES, &mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            result => result?,
        }
        buffer.drain(..ENTRIES_HEADER);
        return Ok((info, buffer));
    }
    Err(io::Error::other("the table keeps changing"))
}

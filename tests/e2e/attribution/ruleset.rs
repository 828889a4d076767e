//! A filter table that is written once, and loaded with iptables or with nft.

use std::fmt::Write;

use anyhow::Result;
use viptrace_tests::lab::{Family, Lab};

/// A match or an action, in iptables' syntax and in nft's.
#[derive(Clone)]
pub(super) struct Clause(String, String);

pub(super) fn clause(iptables: impl Into<String>, nft: impl Into<String>) -> Clause {
    Clause(iptables.into(), nft.into())
}

pub(super) fn from(address: &str) -> Clause {
    clause(format!("-s {address}"), format!("{{ip}} saddr {address}"))
}

pub(super) fn to(address: &str) -> Clause {
    clause(format!("-d {address}"), format!("{{ip}} daddr {address}"))
}

pub(super) fn from_set(set: &str) -> Clause {
    clause(format!("-m set --match-set {set} src"), format!("{{ip}} saddr @{set}"))
}

pub(super) fn to_set(set: &str) -> Clause {
    clause(format!("-m set --match-set {set} dst"), format!("{{ip}} daddr @{set}"))
}

pub(super) fn port(port: u16) -> Clause {
    clause(format!("-p tcp --dport {port}"), format!("tcp dport {port}"))
}

pub(super) fn state(states: &str) -> Clause {
    let nft = format!("ct state {}", states.to_lowercase());
    clause(format!("-m conntrack --ctstate {states}"), nft)
}

pub(super) fn has_mark(value: u32, mask: u32) -> Clause {
    let nft = format!("meta mark & {mask:#x} == {value:#x}");
    clause(format!("-m mark --mark {value:#x}/{mask:#x}"), nft)
}

pub(super) fn set_mark(bits: u32) -> Clause {
    let nft = format!("counter meta mark set mark or {bits:#x}");
    clause(format!("-j MARK --set-mark {bits:#x}/{bits:#x}"), nft)
}

pub(super) fn clear_mark(bits: u32) -> Clause {
    let nft = format!("counter meta mark set mark & {:#x}", !bits);
    clause(format!("-j MARK --set-mark 0/{bits:#x}"), nft)
}

/// `ACCEPT`, `DROP`, `REJECT` or `RETURN`.
pub(super) fn verdict(name: &str) -> Clause {
    clause(format!("-j {name}"), format!("counter {}", name.to_lowercase()))
}

pub(super) fn jump(chain: &str) -> Clause {
    clause(format!("-j {chain}"), format!("counter jump {chain}"))
}

#[derive(Default)]
pub(super) struct Ruleset {
    /// The name of the nftables table, if it is no iptables table.
    table: Option<&'static str>,
    declarations: String,
    sets: String,
    rules: String,
}

impl Ruleset {
    pub(super) fn in_nftables(table: &'static str) -> Self {
        let declarations = format!("add table {{ip}} {table}\n");
        Self { table: Some(table), declarations, ..Self::default() }
    }

    pub(super) fn is_nftables(&self) -> bool {
        self.table.is_some()
    }

    /// Takes nft's words after the table's name, such as `("map", "m { … }")`.
    pub(super) fn declare(&mut self, kind: &str, text: &str) -> Result<()> {
        let table = self.table.unwrap_or_default();
        Ok(writeln!(self.declarations, "add {kind} {{ip}} {table} {text}")?)
    }

    pub(super) fn chain(&mut self, name: &str) -> Result<()> {
        match self.table {
            Some(_) => self.declare("chain", name),
            None => Ok(writeln!(self.declarations, ":{name} -")?),
        }
    }

    pub(super) fn set(&mut self, family: Family, name: &str, member: &str) -> Result<()> {
        if self.is_nftables() {
            let text = format!("{name} {{ type {{ipv}}_addr; elements = {{ {member} }}; }}");
            return self.declare("set", &text);
        }
        let family = family.pick("inet", "inet6");
        writeln!(self.sets, "create {name} hash:ip family {family} timeout 0 -exist")?;
        Ok(writeln!(self.sets, "add {name} {member} timeout 0 -exist")?)
    }

    /// nftables takes one comment of at most 128 bytes for a rule.
    pub(super) fn rule(
        &mut self,
        chain: &str,
        comments: &[&str],
        clauses: &[Clause],
    ) -> Result<()> {
        let comments = Vec::from_iter(comments.iter().copied().filter(|it| !it.is_empty()));
        if let Some(table) = self.table {
            write!(self.rules, "add rule {{ip}} {table} {chain}")?;
            clauses.iter().try_for_each(|Clause(_, nft)| write!(self.rules, " {nft}"))?;
            if !comments.is_empty() {
                write!(self.rules, " comment \"{:.128}\"", comments.join(" "))?;
            }
        } else {
            write!(self.rules, "-A {chain}")?;
            comments
                .iter()
                .try_for_each(|it| write!(self.rules, " -m comment --comment \"{it}\""))?;
            clauses.iter().try_for_each(|Clause(iptables, _)| write!(self.rules, " {iptables}"))?;
        }
        Ok(writeln!(self.rules)?)
    }

    pub(super) fn load(self, lab: &Lab) -> Result<()> {
        let text = format!("{}{}", self.declarations, self.rules);
        if self.is_nftables() {
            return lab.nft(&text);
        }
        lab.node().feed("ipset restore", &self.sets)?;
        lab.iptables("filter", text.trim_end())
    }
}

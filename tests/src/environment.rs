//! Where tests run, and how a test is matched to those places.

use std::fs;
use std::sync::LazyLock;

/// Something that a test cannot do without, and that the machine's own kernel may not offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Kprobes,
    /// BTF for modules, which the probes for rules and conntrack's reasons rest on.
    ModuleBtf,
    Ipvs,
    Ipip,
    /// It loads modules, such as Open vSwitch's, or attaches to a cgroup. Both are done only in a guest.
    Modules,
    /// A kernel without TCX, where tc programs attach as filters.
    TcFilters,
    Netkit,
    /// It changes a machine-wide sysctl, so it runs alone in a guest.
    WholeMachine,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Environment {
    Host,
    Linux6_12,
    Linux6_1,
    Linux5_10,
}

impl Environment {
    /// Cheapest first.
    pub const ALL: [Self; 4] = [Self::Host, Self::Linux6_12, Self::Linux6_1, Self::Linux5_10];
    pub const NEWEST_GUEST: &[Self] = &[Self::Linux6_12];
    pub const RECENT_GUESTS: &[Self] = &[Self::Linux6_12, Self::Linux6_1];
    pub const EVERY_GUEST: &[Self] = &[Self::Linux6_12, Self::Linux6_1, Self::Linux5_10];

    /// A guest is known by its kernel's command line, which no stray variable can imitate.
    pub fn current() -> Self {
        static CURRENT: LazyLock<Environment> = LazyLock::new(|| {
            let line = fs::read_to_string("/proc/cmdline").unwrap_or_default();
            match line.split_whitespace().find_map(|word| word.strip_prefix("viptrace.guest=")) {
                Some("6.12") => Environment::Linux6_12,
                Some("6.1") => Environment::Linux6_1,
                Some("5.10") => Environment::Linux5_10,
                _ => Environment::Host,
            }
        });
        *CURRENT
    }

    pub fn offers(self, need: Need) -> bool {
        match self {
            Self::Host => false,
            Self::Linux6_12 => need != Need::TcFilters,
            Self::Linux6_1 => need != Need::Netkit,
            Self::Linux5_10 => !matches!(need, Need::ModuleBtf | Need::Netkit),
        }
    }
}

/// Where one test runs: in the cheapest environment that meets its needs, and in those it asks for.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub needs: &'static [Need],
    pub also: &'static [Environment],
}

impl Placement {
    pub const ANYWHERE: Self = Self { needs: &[], also: &[] };

    pub fn unmet(self, environment: Environment) -> Option<Need> {
        self.needs.iter().copied().find(|&need| !environment.offers(need))
    }

    pub fn is_scheduled(self, environment: Environment) -> bool {
        let cheapest = Environment::ALL.into_iter().find(|&each| self.unmet(each).is_none());
        self.unmet(environment).is_none()
            && (cheapest == Some(environment) || self.also.contains(&environment))
    }
}

#[cfg(test)]
mod tests {
    use super::Environment::*;
    use super::*;

    fn schedule(needs: &'static [Need], also: &'static [Environment]) -> Vec<Environment> {
        let placement = Placement { needs, also };
        Environment::ALL.into_iter().filter(|&each| placement.is_scheduled(each)).collect()
    }

    #[test]
    fn a_test_runs_where_its_needs_are_met() {
        assert_eq!(schedule(&[], &[]), [Host]);
        assert_eq!(schedule(&[Need::WholeMachine], &[Host]), [Linux6_12]);
        assert_eq!(schedule(&[Need::TcFilters], &[]), [Linux6_1]);
        assert_eq!(schedule(&[Need::ModuleBtf], Environment::EVERY_GUEST), [Linux6_12, Linux6_1]);
    }
}

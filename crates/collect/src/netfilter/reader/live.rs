//! A ruleset that follows the kernel's.

use std::{mem, ops::Deref, sync::Arc, time::Instant};

use tracer_model::rule::{Explanation, Generation};
use tracer_netfilter::{
    CounterId, CounterState, DISPATCH_CHAINS, DropOrigin, NfHook, PacketInfo, Ruleset,
    ServiceFrontend, TracedVerdict, decode::Extensions,
};

use super::{
    counters::{CounterReader, RECENT},
    error::RulesetError,
    ipset::IpsetReader,
    legacy::LegacyReader,
    nft::NftReader,
    sockopt::KernelIndexNames,
};

/// The netfilter rules of the calling thread's network namespace. It derefs to the version that was last read.
///
/// It may move between threads that share that namespace.
#[derive(Default)]
pub struct LiveRuleset {
    current: Ruleset,
    /// The nftables tables before their last change, for events that were still queued then.
    previous: Ruleset,
    /// When the rules were last found changed. A rule that is written again restarts its counter.
    changed_at: Option<Instant>,
    nft: NftReader,
    legacy: LegacyReader,
    ipsets: IpsetReader,
    counters: CounterReader,
}

impl Deref for LiveRuleset {
    type Target = Ruleset;

    fn deref(&self) -> &Ruleset {
        &self.current
    }
}

impl From<LiveRuleset> for Ruleset {
    fn from(live: LiveRuleset) -> Self {
        live.current
    }
}

impl LiveRuleset {
    /// A kernel with no rules, or no netfilter, gives an empty ruleset.
    pub fn read() -> Result<Self, RulesetError> {
        Self::default().first_read()
    }

    /// Like [`Self::read`], but first reads only kube-proxy's dispatch chains, which takes a fraction of the time, and
    /// passes their services to `early`. Those may lack their endpoints. `early` is not called if there are only legacy
    /// tables, which the kernel gives only whole.
    pub fn read_services_first(
        early: impl FnOnce(Vec<ServiceFrontend>),
    ) -> Result<Self, RulesetError> {
        let mut live = Self::default();
        live.nft.only_chains = Some(&DISPATCH_CHAINS);
        live = live.first_read()?;
        if !live.nft_tables.is_empty() {
            early(live.services());
        }
        (live.nft, live.current.nft_tables) = Default::default();
        live.first_read()
    }

    fn first_read(mut self) -> Result<Self, RulesetError> {
        self.refresh()?;
        (self.current.generation, self.changed_at) = (Generation(1), None);
        Ok(self)
    }

    /// Catches up with the kernel, and says whether anything changed. Cheap if nothing did.
    pub fn refresh(&mut self) -> Result<bool, RulesetError> {
        let rules_changed = self.refresh_tables();
        // A read that failed half way may have changed the tables too.
        if !matches!(rules_changed, Ok(false)) {
            self.current.generation.0 += 1;
            self.changed_at = Some(Instant::now());
            self.counters.forget();
            self.ipsets.want(self.current.ipset_names());
        }
        let rules_changed = rules_changed?;
        let Some(ipsets) = self.ipsets.poll()?.filter(|new| *new != *self.current.ipsets) else {
            return Ok(rules_changed);
        };
        self.current.ipsets = Arc::new(ipsets);
        self.previous.ipsets = Arc::clone(&self.current.ipsets);
        self.current.generation.0 += u64::from(!rules_changed);
        Ok(true)
    }

    fn refresh_tables(&mut self) -> Result<bool, RulesetError> {
        let mut names = KernelIndexNames;
        let mut extensions = Extensions::new(&mut names);
        let nft_changed = self.nft.changed()?;
        if nft_changed {
            // Never hold three copies.
            self.previous.nft_tables.clear();
            let tables = self.nft.read(&self.current.nft_tables, &mut extensions)?;
            self.previous.nft_tables = mem::replace(&mut self.current.nft_tables, tables);
            self.previous.generation = self.current.generation;
        }
        Ok(self.legacy.refresh(&mut self.current.legacy_tables, &mut extensions)? || nft_changed)
    }

    /// [`Ruleset::traced_rule`], in whichever of the last two versions has a rule that fits the packet. A table that is
    /// created again reuses its handles for other rules.
    pub fn observed(&self, verdict: &TracedVerdict, packet: &PacketInfo) -> Option<Explanation> {
        let find = |rules: &Ruleset| rules.traced_rule(verdict, packet);
        let found = match find(&self.current) {
            Some(current) if current.fits => Some(current),
            current => match find(&self.previous) {
                Some(previous) if previous.fits => Some(previous),
                previous => current.or(previous),
            },
        };
        found.map(|rule| rule.explanation)
    }

    /// [`Ruleset::explain_drop`], with counters that are read from the kernel now, at a limited rate.
    pub fn explain_drop(
        &mut self,
        packet: &PacketInfo,
        hooks: &[NfHook],
        origin: DropOrigin,
    ) -> Option<Explanation> {
        let Self { current, previous, changed_at, nft, legacy, counters, .. } = self;
        current.explain_drop(packet, hooks, origin, |ids| {
            counters.update(current, ids, nft, legacy);
            let just_changed = changed_at.is_some_and(|at| at.elapsed() <= RECENT);
            let state = |&id: &CounterId| match counters.state(id) {
                CounterState::Zero if just_changed && !current.kept_rule(id, previous) => {
                    CounterState::Reset
                }
                state => state,
            };
            ids.iter().map(state).collect()
        })
    }
}

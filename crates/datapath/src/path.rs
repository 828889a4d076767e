//! The result of a simulation: the steps that a call's packets took, what they read, and how it ended.

use std::net::IpAddr;

use tracer_model::{
    finding::{Failure, Prediction, QuotedRule, RuleEffect},
    net::{Direction, IfIndex, Mac, Tuple},
    ruleset::{ChainId, NfHook},
    snapshot::SysctlKey,
};

use crate::{
    fib::FibResult,
    prediction,
    world::{DeviceId, NetnsId, World},
};

#[derive(Clone, Debug)]
pub struct Path {
    pub steps: Vec<Step>,
    pub verdict: Verdict,
    /// It assumes something that the snapshots do not tell, such as what a BPF program does.
    pub is_guess: bool,
    /// The direction of the packet with which it ended.
    pub direction: Direction,
    pub(crate) reads: Vec<Read>,
    pub(crate) choices: Vec<(Fork, usize)>,
}

impl Path {
    /// How and where it fails, if it does.
    pub fn prediction(&self, world: &World) -> Option<Prediction> {
        prediction::of(world, self)
    }

    /// A gateway that a packet is sent by though its destination is on the link, and of which nothing shows that it exists:
    /// no known namespace has its address, and the sender has never resolved it.
    pub fn unproven_gateway(&self, world: &World) -> Option<(NetnsId, IpAddr)> {
        self.steps.iter().find_map(|step| {
            let (StepKind::Route(to, found), netns) = (&step.kind, &world[step.ns]) else {
                return None;
            };
            let gateway = found.route_in(netns)?.gateway?;
            let is_on_link =
                netns.addresses.iter().any(|own| !own.has_no_route && own.net.contains(to));
            let is_resolved = netns
                .neighbours
                .known()
                .iter()
                .any(|it| it.address == gateway && it.state.mac().is_some());
            let is_known = is_resolved || world.holders(gateway).next().is_some();
            (step.ns.is_node() && is_on_link && !is_known).then_some((step.ns, gateway))
        })
    }

    /// The rule or policy that drops the packet.
    pub fn quote_dropping_rule(&self, world: &World) -> Option<QuotedRule> {
        self.dropping_rule().map(|at| world.quote(at.chain, world.rule(at)))
    }

    /// The rule behind one of the request's NAT steps. IPVS has none.
    pub fn quote_nat_rule(&self, world: &World, step: &Step) -> Option<QuotedRule> {
        self.reads.iter().find_map(|read| match (read, &step.kind) {
            (Read::Fired(at, RuleEffect::Dnat { .. }), StepKind::Dnat)
            | (Read::Fired(at, RuleEffect::Snat), StepKind::Snat)
                if at.chain.ns == step.ns =>
            {
                Some(world.quote(at.chain, world.rule(*at)))
            }
            _ => None,
        })
    }

    /// The rule or policy that ended it.
    pub(crate) fn dropping_rule(&self) -> Option<RuleRef> {
        self.verdict.failure().filter(|it| **it == Failure::RuleDrop)?;
        self.reads.iter().rev().find_map(|read| match read {
            Read::Fired(rule, RuleEffect::Drops(_)) => Some(*rule),
            _ => None,
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// It reaches a listener, and every reply comes back.
    Works,
    /// It leaves the known nodes in good order, and an answer would come back.
    Leaves,
    Fails(NetnsId, Failure),
    Unknown(NetnsId, Obstacle),
}

impl Verdict {
    pub fn is_good(&self) -> bool {
        matches!(self, Self::Works | Self::Leaves)
    }

    pub fn failure(&self) -> Option<&Failure> {
        if let Self::Fails(_, failure) = self { Some(failure) } else { None }
    }
}

/// What keeps the model from following a packet further.
#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    /// A part of the snapshot.
    Unread(&'static str),
    /// This interface's driver, or a tc action on it.
    Interface(String),
    /// A third-party BPF program on this interface.
    Program(String),
    Rule(Box<QuotedRule>),
    Route,
    Ipsec,
    /// There are more forks or hops than are followed.
    TooComplex,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub ns: NetnsId,
    pub kind: StepKind,
    pub direction: Direction,
    /// After the step. In a tunnel, it is the inner packet's.
    pub tuple: Tuple,
}

#[derive(Clone, Debug, PartialEq)]
pub enum StepKind {
    Ingress(IfIndex),
    /// For this destination, which for a tunnel is the outer one.
    Route(IpAddr, FibResult),
    Dnat,
    Snat,
    /// With the remote end.
    Encap(IpAddr),
    Decap,
    Egress(IfIndex),
    Deliver,
}

/// Something that decided a step, and so may be what is wrong.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Read {
    Sysctl(NetnsId, Option<IfIndex>, SysctlKey),
    Interface(DeviceId),
    Lookup {
        ns: NetnsId,
        to: IpAddr,
        result: FibResult,
    },
    Neighbour(DeviceId, IpAddr),
    /// Only the neighbour table says that this machine outside does not answer.
    SilentOutside(DeviceId, IpAddr),
    /// On a bridge or a VXLAN device.
    Fdb(DeviceId, Mac),
    Xfrm(NetnsId, usize),
    Filter(DeviceId, usize),
    Fired(RuleRef, RuleEffect),
    /// It is the rule that ended the path, and this is the IP packet that it saw.
    Dropped {
        rule: RuleRef,
        hook: NfHook,
        packet: Tuple,
        is_reply: bool,
    },
    /// A NAT rule whose only condition that failed is this statement.
    Missed(RuleRef, usize),
    /// A NAT chain that this packet entered and came back from. `is_its_own` says that a rule on the way there named
    /// the packet's destination.
    Returned {
        chain: ChainRef,
        hook: NfHook,
        packet: Tuple,
        is_its_own: bool,
    },
    /// A DNAT took a packet whose destination no rule on the way to it named.
    BlanketDnat(RuleRef),
    /// The packet left the known nodes for this address.
    Exit(DeviceId, IpAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ChainRef {
    pub ns: NetnsId,
    /// The position among the namespace's tables.
    pub table: usize,
    pub id: ChainId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RuleRef {
    pub chain: ChainRef,
    /// `None` for the policy.
    pub index: Option<usize>,
}

/// A place where the kernel chooses by chance or by hash, or where the model has to guess. It is the same in a changed
/// copy of the world.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fork {
    /// By the rule's handle, and the statement's position.
    Rule(ChainRef, u64, usize),
    NatOrder(NetnsId),
    /// By the priority that some hook functions share.
    HookOrder(NetnsId, NfHook, i32),
    IpRule(NetnsId, IpAddr),
    /// By the source and the destination, which the multipath hash takes.
    NextHop(NetnsId, IpAddr, IpAddr),
    Neighbour(DeviceId, IpAddr),
    Program(DeviceId),
    /// By the filter's priority.
    Filter(DeviceId, u16),
    /// Whether the call is in the class whose qdisc drops.
    Class(DeviceId),
    RealServer(NetnsId),
    Listener(NetnsId),
    Fdb(DeviceId),
    CachedHeader(DeviceId),
    /// Whether the copy that a promiscuous bridge passes up keeps its conntrack entry.
    TrackedCopy(DeviceId),
}

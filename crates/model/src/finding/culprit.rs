//! The thing that makes a call fail, and the commands that cure it.

use std::net::IpAddr;

use super::{Code, Prediction};
use crate::{
    cluster::ObjectName,
    net::{Direction, Mac},
    rule::Backend,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Culprit {
    pub place: Place,
    pub flaw: Flaw,
    /// A second thing that has to change too.
    pub also: Option<(Place, Flaw)>,
    /// How and where the simulated call fails. There is none if it only leaves and is not answered.
    pub prediction: Option<Prediction>,
    /// The simulated call works once these have been run.
    pub remedy: Option<Remedy>,
}

impl Culprit {
    /// The code for a flaw that is a kind of fault by itself, however the packet is then lost.
    pub fn own_code(&self) -> Option<Code> {
        match self.flaw {
            Flaw::AddressTwice { .. } | Flaw::SubnetTwice { .. } => Some(Code::DuplicateAddress),
            Flaw::Rule { effect: RuleEffect::Dnat { hides_listener: true }, .. }
                if self.place.pod.is_none() =>
            {
                Some(Code::ListenerShadowed)
            }
            _ => None,
        }
    }
}

/// A node's network namespace, or that of one of its pods.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub node: String,
    pub pod: Option<PodPlace>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PodPlace {
    /// The node's end of its veth, or else its own macvlan interface.
    pub link: String,
    pub name: Option<ObjectName>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Remedy {
    pub node: String,
    pub commands: Vec<Command>,
}

/// A program and its arguments. Text from a rule or a name is only ever one whole word.
#[derive(Clone, Debug, PartialEq)]
pub struct Command(pub Vec<String>);

/// What is wrong with it. Routes, rules and entries are given as their own tools print them.
#[derive(Clone, Debug, PartialEq)]
pub enum Flaw {
    /// It has no value if its module is not loaded.
    Sysctl {
        name: String,
        value: Option<String>,
        wanted: String,
    },
    /// `hides` is the route that would otherwise be taken.
    Route {
        route: String,
        hides: Option<String>,
    },
    /// Two interfaces have the same subnet, and the wrong one's route comes first.
    SubnetTwice {
        route: String,
        hides: String,
    },
    DeadNextHop {
        route: String,
        gateway: IpAddr,
    },
    RouteMissing {
        to: IpAddr,
        route: Option<String>,
    },
    IpRule {
        rule: String,
        route: Option<String>,
        hides: Option<String>,
    },
    /// `like` are the rules that every other pod has, and `route` is where they lead.
    IpRuleMissing {
        address: Option<IpAddr>,
        like: Vec<String>,
        route: Option<String>,
    },
    Rule {
        rule: QuotedRule,
        effect: RuleEffect,
    },
    /// The rule would be right for the call, but for one condition. With the members of the set that it tests.
    RuleMisses {
        rule: QuotedRule,
        condition: String,
        masquerades: bool,
        members: Vec<String>,
    },
    /// Nothing in the chain `rule.chain` leads to the chain `to`. `rule.text` is the missing rule.
    JumpMissing {
        rule: QuotedRule,
        to: String,
        masquerades: bool,
    },
    /// The call enters a chain that is for its destination, and no rule there translates it.
    NatMissing {
        chain: QuotedRule,
    },
    MasqueradeMissing {
        source: IpAddr,
        to: IpAddr,
        owner: Option<Owner>,
    },
    Interface {
        name: String,
        fault: InterfaceFault,
    },
    /// The address belongs to another machine or pod, or to this one if that is known.
    AddressTwice {
        address: IpAddr,
        link: String,
        owner: Option<Place>,
    },
    /// A permanent entry. With the MAC address that the neighbour really has.
    Neighbour {
        entry: String,
        real: Option<Mac>,
    },
    NeighbourMissing {
        address: IpAddr,
        link: String,
    },
    /// `instead` is the right port or remote end.
    Fdb {
        entry: String,
        instead: Option<String>,
        is_own_address: bool,
    },
    FdbMissing {
        mac: Mac,
        link: String,
    },
    Xfrm {
        policy: String,
        blocks: bool,
    },
    /// A filter or a qdisc.
    Tc {
        text: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct QuotedRule {
    pub backend: Backend,
    pub table: String,
    pub chain: String,
    pub text: String,
    pub owner: Option<Owner>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuleEffect {
    Drops(Direction),
    /// It translates the destination. `hides_listener` says that a socket here listens on the address that was called.
    Dnat {
        hides_listener: bool,
    },
    Snat,
    /// It ends a chain before the rule that the call needs.
    EndsChain,
    Notrack,
    /// It sets a mark, a conntrack zone or a header field.
    Alters,
}

/// The program that wrote a rule, and will write it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Owner {
    #[strum(to_string = "kube-proxy")]
    KubeProxy,
    #[strum(to_string = "the CNI's agent")]
    Cni,
    #[strum(to_string = "firewalld")]
    Firewalld,
    #[strum(to_string = "ufw")]
    Ufw,
    Docker,
}

#[derive(Clone, Debug, PartialEq)]
pub enum InterfaceFault {
    Down,
    NoArp,
    /// With the address that its neighbours expect.
    NoAddress(Option<IpAddr>),
    NotInBridge(String),
    InBridge(String),
    Mtu {
        mtu: u32,
        wanted: u32,
    },
    /// A bridge port's setting, as `bridge -d link` prints it.
    Port(PortSetting),
    /// A macvlan interface, which its parent's own stack cannot reach.
    Macvlan {
        parent: String,
    },
    /// A macvlan interface with its parent's own MAC address, as in passthru mode.
    TakesFrames {
        parent: String,
    },
    /// Its MAC address is also that of `other`.
    MacTwice {
        mac: Mac,
        other: String,
    },
    /// Its MAC address is not the one in its peers' permanent entries.
    MacChanged {
        mac: Mac,
        expected: Mac,
    },
    /// A VXLAN device whose VNI or port is not its peer's.
    TunnelMismatch {
        own: (u32, u16),
        peer: (u32, u16),
    },
    TunnelSourceGone(IpAddr),
}

/// The setting that stops a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumIter)]
pub enum PortSetting {
    #[strum(to_string = "hairpin off")]
    HairpinOff,
    #[strum(to_string = "isolated on")]
    Isolated,
    #[strum(to_string = "locked on")]
    Locked,
    #[strum(to_string = "a state other than forwarding")]
    Blocked,
    #[strum(to_string = "learning off")]
    NoLearning,
    #[strum(to_string = "bcast_flood off")]
    NoBroadcastFlood,
    #[strum(to_string = "mcast_flood off")]
    NoMulticastFlood,
    #[strum(to_string = "proxy_arp on")]
    ProxyArp,
}

//! The lab: up to two nodes, their pods, an outside machine and the network that joins them.
//!
//! ```text
//! client  api  spare        far
//!     \    |    /            |
//!         node              peer       outsider
//!          |                 |            |
//!          +------------- backbone -------+       it discards what it has no route for
//! ```

mod cilium;
mod crowd;
mod daemons;
mod dataplane;
mod ebpf;
mod family;
mod firewalls;
mod host;
mod layout;
mod mounts;
mod ovn;
mod stacked;
mod switch;
mod tunnels;
mod wiring;

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::Value;

pub use self::daemons::Daemons;
pub use self::dataplane::{Dataplane, Delivery, Hook, Maps, PodEntry};
pub use self::family::Family;
pub use self::firewalls::Firewalls;
pub use self::host::Host;
pub use self::layout::{NODE_VTEP_MAC, PEER_VTEP_MAC};
pub use self::tunnels::{IPSEC_KEYS, WIREGUARD_KEYS};
pub use self::wiring::Attachment;
use crate::environment::Environment;
use crate::proxy::Proxy;
use crate::traffic::Client;

/// How long to wait for what should happen. Only a failing test waits it out.
pub const DEADLINE: Duration = Duration::from_secs(90);

/// A step that changes the lab.
pub type Action = fn(&Lab) -> Result<()>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Backbone,
    /// The node that viptrace runs on.
    Node,
    Peer,
    Outsider,
    Client,
    Api,
    Spare,
    Far,
}

pub struct Lab {
    pub family: Family,
    pub proxy: Proxy,
    /// How long clients wait before they report silence.
    pub patience: Cell<Duration>,
    /// What happens in the pause of [`Lab::converse`].
    pub interruption: Cell<Option<Action>>,
    kept: RefCell<Vec<Box<dyn Any>>>,
    /// Those of the node, and those of its peer.
    daemons: [OnceCell<Daemons>; 2],
    dataplane: OnceCell<Dataplane>,
    hosts: [OnceCell<Host>; Role::Far as usize + 1],
}

impl Lab {
    /// Builds a lab and waits until it carries packets.
    pub fn build(family: Family, proxy: Proxy, layout: Action) -> Result<Self> {
        let lab = Self {
            family,
            proxy,
            patience: Cell::new(DEADLINE),
            interruption: Cell::new(None),
            kept: RefCell::default(),
            daemons: Default::default(),
            dataplane: OnceCell::new(),
            hosts: Default::default(),
        };
        layout(&lab)?;
        lab.settle()?;
        Ok(lab)
    }

    /// The namespace for a role, made on first use.
    pub fn host(&self, role: Role) -> &Host {
        self.hosts[role as usize].get_or_init(|| Host::new(self.family).expect("a new namespace"))
    }

    pub fn node(&self) -> &Host {
        self.host(Role::Node)
    }

    pub fn from(&self, role: Role) -> Client<'_> {
        Client::new(self.host(role), self.patience.get())
    }

    pub fn client(&self) -> Client<'_> {
        self.from(Role::Client)
    }

    /// The client, for traffic that works even where the scenario expects silence.
    pub fn patient_client(&self) -> Client<'_> {
        Client::new(self.host(Role::Client), DEADLINE)
    }

    /// Open vSwitch and OVN on one of the two nodes.
    pub fn daemons(&self, role: Role) -> &Daemons {
        self.daemons[usize::from(role == Role::Peer)]
            .get_or_init(|| Daemons::new().expect("a new folder"))
    }

    pub fn load_modules(&self, names: &str) -> Result<()> {
        ensure!(Environment::current() != Environment::Host, "modules are loaded only in a guest");
        self.node().run(&format!("modprobe --all {names}")).map(drop)
    }

    /// Keeps a server, connection or guard for as long as the lab.
    pub fn keep(&self, resource: impl Any) {
        self.kept.borrow_mut().push(Box::new(resource));
    }

    /// Waits until every interface that is up carries packets.
    pub fn settle(&self) -> Result<()> {
        let start = Instant::now();
        for host in self.hosts.iter().filter_map(OnceCell::get) {
            while !host.is_settled()? {
                ensure!(
                    start.elapsed() < DEADLINE,
                    "an interface stays down: {}",
                    host.run("ip addr")?
                );
                thread::sleep(Duration::from_millis(40));
            }
        }
        Ok(())
    }

    /// Pastes a remedy's commands into a shell on the node. Gives whether there were any.
    pub fn paste(&self, remedy: &Value) -> Result<bool> {
        self.paste_on(Role::Node, remedy)
    }

    pub fn paste_on(&self, role: Role, remedy: &Value) -> Result<bool> {
        for command in remedy["commands"].as_array().into_iter().flatten().filter_map(Value::as_str)
        {
            let output = self
                .host(role)
                .enter(|| Ok(Command::new("sh").args(["-c", command]).output()?))?;
            ensure!(
                output.status.success(),
                "`{command}` failed: {}",
                String::from_utf8_lossy(&output.stderr)
            );
        }
        self.settle()?;
        Ok(!remedy.is_null())
    }

    /// One connection to the shop with two exchanges, and the interruption between them.
    pub fn converse(&self) -> Result<()> {
        let mut connection = self.patient_client().connect("{shop}:443")?;
        connection.exchange(64)?;
        if let Some(interrupt) = self.interruption.get() {
            interrupt(self)?;
        }
        connection.exchange(64)?;
        connection.close()
    }
}

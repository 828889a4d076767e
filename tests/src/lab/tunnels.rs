//! Two nodes with routed pods, and the backend `{far}` behind Geneve, GRE, WireGuard or IPsec.

use anyhow::Result;

use super::{Attachment, Lab, NODE_VTEP_MAC, PEER_VTEP_MAC, Role};

/// The private keys of the node and of its peer, one that neither has any more, and their shared key. They are
/// the lab's alone.
pub const WIREGUARD_KEYS: [&str; 4] = [
    "cE5vZGVLZXlPZlRoZUxhYk5vZGVLZXlPZlRoZUxhYkE=",
    "cFBlZXJLZXlPZlRoZUxhYlBlZXJLZXlPZlRoZUxhYkE=",
    "cE9sZEtleU9mVGhlTGFiT2xkS2V5T2ZUaGVMYWJPbEE=",
    "U2hhcmVkS2V5T2ZUaGVMYWJTaGFyZWRLZXlPZlRoZUw=",
];
/// The keys of the states from the node and from its peer, and one more.
pub const IPSEC_KEYS: [&str; 3] =
    ["FromTheNodeOfThisLab", "FromThePeerOfThisLab", "NobodyElseHasThisKey"];

/// Each node, its name, and the other's.
const SIDES: [(Role, &str, &str); 2] = [(Role::Node, "node", "peer"), (Role::Peer, "peer", "node")];
const MACS: [&str; 2] = [NODE_VTEP_MAC, PEER_VTEP_MAC];

impl Lab {
    pub fn geneve(&self) -> Result<()> {
        self.load_modules("geneve")?;
        self.tunnel(|_, there| format!("geneve id 77 dstport 16081 remote {{{there}}}"), "")
    }

    pub fn gre(&self) -> Result<()> {
        self.load_modules("ip_gre")?;
        self.tunnel(|here, there| format!("gre local {{{here}}} remote {{{there}}} key 77"), "")
    }

    /// The routes give the remote end.
    pub fn external_vxlan(&self) -> Result<()> {
        self.tunnel(|_, _| "vxlan external dstport 14789".to_owned(), "encap ip id 77 dst {there}")
    }

    fn tunnel(&self, kind: fn(&str, &str) -> String, route: &str) -> Result<()> {
        self.two_nodes(Attachment::Routed)?;
        for (role, here, there) in SIDES {
            let (kind, route) = (kind(here, there), route.replace("there", there));
            let (host, is_bare) = (self.host(role), kind.starts_with("gre"));
            let [own, other] = if role == Role::Node { MACS } else { [MACS[1], MACS[0]] };
            let address = if is_bare { String::new() } else { format!("address {own}") };
            host.ip(&format!(
                "link add tunnel0 up mtu 1400 {address} type {kind}
                 route add {{{there}_pods}} {route} via {{link_gateway}} dev tunnel0 onlink"
            ))?;
            if !is_bare {
                host.ip(&format!("neigh add {{link_gateway}} lladdr {other} dev tunnel0"))?;
            }
        }
        Ok(())
    }

    pub fn wireguard(&self) -> Result<()> {
        self.load_modules("wireguard")?;
        self.two_nodes(Attachment::Routed)?;
        for (role, _, there) in SIDES {
            self.host(role).ip(&format!(
                "link add wg0 up type wireguard\nroute add {{{there}_pods}} dev wg0"
            ))?;
        }
        self.set_wireguard_peer(Role::Peer, WIREGUARD_KEYS[0], "{node_pods}")?;
        self.set_wireguard_peer(Role::Node, WIREGUARD_KEYS[1], "{peer_pods}")
    }

    /// Gives a node one peer: the one with this private key.
    pub fn set_wireguard_peer(&self, role: Role, key: &str, allowed: &str) -> Result<()> {
        let (host, [own, _, _, shared]) = (self.host(role), WIREGUARD_KEYS);
        let (own, there) =
            if role == Role::Node { (own, "{peer}") } else { (WIREGUARD_KEYS[1], "{node}") };
        let public = host.feed("wg pubkey", key)?;
        let configuration = format!(
            "[Interface]\nPrivateKey={own}\nListenPort=51871
             [Peer]\nPublicKey={public}\nPresharedKey={shared}\nEndpoint={there}:51871\nAllowedIPs={allowed}"
        );
        host.feed("wg setconf wg0 /proc/self/fd/0", &configuration).map(drop)
    }

    /// ESP in tunnel mode between the two pod networks.
    pub fn ipsec(&self) -> Result<()> {
        self.load_modules("xfrm_user esp4 esp6")?;
        self.two_nodes(Attachment::Routed)?;
        for (role, here, there) in SIDES {
            let policy = |from, to, side| {
                format!(
                    "xfrm policy add src {{{from}_pods}} dst {{{to}_pods}} dir {side} \
                     tmpl src {{{from}}} dst {{{to}}} proto esp reqid 5 mode tunnel"
                )
            };
            let route = format!("route add {{{there}_pods}} via {{{there}}}");
            self.host(role)
                .ip(&[route, policy(here, there, "out"), policy(there, here, "fwd")].join("\n"))?;
            self.set_ipsec_states(role, 0x2002, IPSEC_KEYS[1])?;
        }
        Ok(())
    }

    /// Replaces a node's states. The SPI and the key are those that it has for the packets from the peer.
    pub fn set_ipsec_states(&self, role: Role, spi: u32, key: &str) -> Result<()> {
        let state = |from, to, spi, key| {
            format!(
                "xfrm state add src {{{from}}} dst {{{to}}} proto esp spi {spi} reqid 5 mode tunnel \
                 aead rfc4106(gcm(aes)) {key} 128"
            )
        };
        let states =
            [state("node", "peer", 0x1001, IPSEC_KEYS[0]), state("peer", "node", spi, key)];
        self.host(role).ip(&format!("xfrm state flush\n{}", states.join("\n")))
    }
}

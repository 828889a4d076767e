//! The words that are kept, because they belong to the software and not to a site.

use std::sync::LazyLock;

use rustc_hash::FxHashSet;

/// It ignores case.
pub(super) struct Allowlist(LazyLock<FxHashSet<&'static str>>);

impl Allowlist {
    pub(super) fn has(&self, word: &str) -> bool {
        self.0.contains(&*word.to_ascii_lowercase())
    }
}

macro_rules! allowlist {
    ($list:literal) => {
        Allowlist(LazyLock::new(|| $list.split_whitespace().collect()))
    };
}

/// The labels that give a DNS name its form, and the names that stand for no one interface.
pub(super) static LABELS: Allowlist =
    allowlist!("svc pod cluster local localhost arpa in-addr ip6 _tcp _udp _sctp lo all");

/// Kubernetes' own kinds of workload, conditions of pods, and reasons for those and for containers' states.
pub(super) static STATUS_WORDS: Allowlist = allowlist!(
    "Deployment StatefulSet DaemonSet ReplicaSet ReplicationController Job CronJob Node PodScheduled Initialized \
     ContainersReady Ready Unschedulable ContainersNotInitialized ContainersNotReady ReadinessGatesNotReady PodCompleted \
     PodFailed NodeNotReady CrashLoopBackOff ImagePullBackOff ErrImagePull ContainerCreating PodInitializing \
     CreateContainerConfigError CreateContainerError RunContainerError StartError Completed Error OOMKilled Unknown"
);

/// What the names of interfaces are made of, between their digits and punctuation.
pub(super) static INTERFACES: Allowlist = allowlist!(
    "lo eth en eno ens enp em s p f np d bond team vlan br bridge cbr cni docker virbr dummy tun \
     tap tunl sit gre gretap erspan ip tnl vti wg wireguard vxlan geneve genev sys flannel v calico \
     cali kube ipvs if nodelocaldns cilium host net weave datapath ovs system antrea gw veth lxc \
     int ex ovn k8s mp ipsec xfrm"
);

/// How the names of interfaces start when the rest is a hash of a pod's name, or a MAC address.
pub(super) const INTERFACE_PREFIXES: [&str; 10] =
    ["veth", "cali", "lxc", "eni", "azv", "gke", "tap", "br-", "enx", "wlx"];

/// What the names of tables, chains and sets start with.
pub(super) static CHAINS: Allowlist = allowlist!(
    "filter nat mangle raw security prerouting input forward output postrouting accept drop reject \
     return queue log nflog nfqueue dnat snat masquerade masquerading redirect mark connmark ct \
     notrack trace tcpmss tproxy checksum kube proxy service services svc svl sep ext xlb fw \
     nodeport nodeports node port external firewall masq load balancer cluster ip ips loop back \
     local tcp udp sctp ipvs source ranges router pod nwplcy default endpoint endpoints no check \
     for chain pre post hairpin cali tw fi fo pi po pri pro to from wl hep host dispatch outgoing \
     fip all ipam pools cali40all cali40masq cali60all cali60masq flannel fwd postrtg cni hostport \
     setmark dn docker user isolation stage cilium weave npc ingress egress agent istio inbound in \
     out aws firewalld ufw ufw6 before after calico ttl hl netmap synproxy zones policies policy \
     public trusted internal dmz block"
);

/// How the names start by which a rule's owner is recognised, even where no punctuation follows.
pub(super) const OWNER_PREFIXES: [&str; 4] = ["FLANNEL", "CILIUM", "DOCKER", "ufw"];

/// The folders and files on the way to a network namespace.
pub(super) static NETNS_FOLDERS: Allowlist = allowlist!("var run docker netns proc task ns net");

/// The syntax of iptables and nft, as viptrace prints it, between the hyphens.
pub(super) static SYNTAX: Allowlist = allowlist!(
    "a d f g i j m o p s accept ack add addr addrtype adm admin advert advertisement ah alert all \
     any anycast arp assured audit avgpkt balance big blackhole bridged broadcast burst bypass \
     bytes cgroup checksum chunk clamp code comment confirmed connmark conntrack continue counter \
     cpu crit ct ctdir ctexpire ctmask ctorigdst ctorigdstport ctorigsrc ctorigsrcport ctproto \
     ctrepldst ctrepldstport ctreplsrc ctreplsrcport ctstate ctstatus cwr daddr day dccp debug \
     delete destination direction dnat done dport dports drop dst dup dying dynset echo ecn emerg \
     eq err esp established ether event every exceeded exists expected expiration fail fib fill \
     fin flags flow frag fully goto gre group gt hash helper hitcount hl hoplimit host hour \
     ibrname icmp icmp6 icmpv6 icmpx id iface igmp ih iif iifgroup iifkind iifname iiftype in inc \
     info invalid invert ip ip6 ipencap iprange ipsec ipv4 ipv6 ipvs is jump l3proto l4proto label \
     last length level limit listener ll local log loose lt mac map mark mask masquerade match \
     meta min minute missing mld mld2 mod mode mss multicast multiport name nd needed neighbor net \
     new nexthdr nfacct nflog nfmask nfproto nfqueue nftrace nh no nomatch none notice notrack nth \
     num numgen objref obrname off offset oif oifgroup oifkind oifname oiftype option original \
     ospf other out over packet packets parameter persistent physdev pkt pkttype pmtu policy port \
     ports prefix priority probability problem prohibit prohibited prot proto protocol psh quench \
     query queue random range rate rcheck rdest reap recent redirect reject related remove reply \
     report request reset restore return route router rpfilter rsource rst rt rtclassid rttl \
     saddr save sctp sec secmark second seconds seen seen_reply set size skgid skuid snaplen snat \
     solicit solicitation source sport sports src state statistic status syn tcp tcpmss th \
     threshold time timestamp to too ttl type types udp udplite unicast unreachable unspec \
     untracked update urg vaddr validmark vmap vport vproto vrrp warn week with xmark zone \
     bitwise exthdr fwd on osf socket synproxy tproxy tunnel xfrm"
);

/// What kube-proxy's comments say, after a service's name or without one.
pub(super) static COMMENTS: Allowlist = allowlist!(
    "has no local endpoints cluster ip external loadbalancer health check node port ports traffic \
     not accepted by masquerade for destinations pod route to kubernetes service services portals \
     externally visible nodeports note this must be the last rule rules in chain postrouting \
     requiring snat forwarding conntrack firewall load balancer dropping marked packets block \
     incoming localnet connections flanneld masq forward"
);

/// What the fields, actions and stages of OpenFlow and of OVN are made of, and the words of the daemon's
/// complaints.
pub(super) static OPENFLOW: Allowlist = allowlist!(
    "acl action actions adminnetworkpolicy after alert apply arp baselineadminnetworkpolicy blocked \
     bucket check clone commit conj controller ct dec dl dnat down drop dst egressfirewall est eth \
     eval exception field flags goto group hint icmp id in info inport input inv ip ipv is l lb lkup \
     live load log lr ls mark mcast metadata move name nat nd new next no nonexistent ns nw nx nxm \
     of out outport output pipeline port reg reject rel resubmit routing rpl sctp sec set severity \
     skipping snat src state table tcp to tp trk ttl tun udp unknown userdata verdict xreg xxreg zone"
);

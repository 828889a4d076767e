// The lab's eBPF dataplane, for TCP and UDP in both IP families. `tests/src/lab/dataplane.rs` is its agent.
//
// It finds services in maps that are laid out as Cilium's and Calico's, and leaves in a dropped packet what
// Cilium does. It shares no code with either.
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

char LICENSE[] SEC("license") = "Dual MIT/GPL";

#define TABLE(name, kind, key_type, value_type, flags) \
  struct {                                             \
    __uint(type, BPF_MAP_TYPE_##kind);                 \
    __uint(max_entries, 512);                          \
    __uint(map_flags, flags);                          \
    __type(key, key_type);                             \
    __type(value, value_type);                         \
  } name SEC(".maps")

// An IPv4 address is mapped into IPv6.
struct address { __be32 words[4]; };
struct end { struct address address; __be16 port; __u16 proto; };
struct ends { struct end source, destination; };

// Services.

struct slot4 { __be32 address; __be16 dport; __u16 backend_slot; __u8 proto, scope, pad[2]; };
struct slot6 { struct address address; __be16 dport; __u16 backend_slot; __u8 proto, scope, pad[2]; };
struct slot { __u32 backend_id; __u16 count, reverse_id; __u8 flags[4]; };
struct backend4 { __be32 address; __be16 port; __u8 rest[6]; };
struct backend6 { struct address address; __be16 port; __u8 rest[6]; };
TABLE(cilium_lb4_services_v2, HASH, struct slot4, struct slot, 0);
TABLE(cilium_lb6_services_v2, HASH, struct slot6, struct slot, 0);
TABLE(cilium_lb4_backends_v3, HASH, __u32, struct backend4, 0);
TABLE(cilium_lb6_backends_v3, HASH, __u32, struct backend6, 0);

struct __attribute__((packed)) frontend { __u32 prefix; __be32 addr; __u16 port; __u8 protocol; __be32 source; __u8 pad; };
struct backends { __u32 id, count, local, affinity, flags; };
struct ordinal { __u32 id, ordinal; };
struct target { __be32 addr; __u16 port; __u8 pad[2]; };
TABLE(cali_v4_nat_fe3, LPM_TRIE, struct frontend, struct backends, BPF_F_NO_PREALLOC);
TABLE(cali_v4_nat_be, HASH, struct ordinal, struct target, 0);

// It has the size of Cilium's map of services, and its fields in other places.
struct reordered { __u16 count, reverse_id; __u32 backend_id; __u8 flags[4]; };
TABLE(reordered_services, HASH, struct slot4, struct reordered, 0);

enum lookup { NO_SERVICE, NO_BACKEND, TRANSLATED };

static __always_inline int is_ipv4(const struct address *address) {
  return !address->words[0] && !address->words[1] && address->words[2] == bpf_htonl(0xffff);
}

static __always_inline struct address mapped(__be32 ipv4) { return (struct address){{0, 0, bpf_htonl(0xffff), ipv4}}; }

#define IN_CILIUM(family, key, end, convert)                                                              \
  struct slot *slot = bpf_map_lookup_elem(&cilium_lb##family##_services_v2, &key);                        \
  if (!slot) return NO_SERVICE;                                                                           \
  key.backend_slot = 1;                                                                                   \
  if (!slot->count || !(slot = bpf_map_lookup_elem(&cilium_lb##family##_services_v2, &key))) return NO_BACKEND; \
  struct backend##family *backend = bpf_map_lookup_elem(&cilium_lb##family##_backends_v3, &slot->backend_id); \
  if (!backend) return NO_BACKEND;                                                                        \
  end->address = convert(backend->address);                                                               \
  end->port = backend->port;                                                                              \
  return TRANSLATED

static __always_inline enum lookup in_cilium4(struct end *end) {
  struct slot4 key = {.address = end->address.words[3], .dport = end->port, .proto = end->proto};
  IN_CILIUM(4, key, end, mapped);
}

static __always_inline enum lookup in_cilium6(struct end *end) {
  struct slot6 key = {.address = end->address, .dport = end->port, .proto = end->proto};
  IN_CILIUM(6, key, end, );
}

static __always_inline enum lookup in_calico(struct end *end) {
  struct frontend key = {.prefix = 88, .addr = end->address.words[3], .port = bpf_ntohs(end->port), .protocol = end->proto};
  struct backends *all = bpf_map_lookup_elem(&cali_v4_nat_fe3, &key);
  if (!all) return NO_SERVICE;
  struct ordinal first = {.id = all->id};
  struct target *target = bpf_map_lookup_elem(&cali_v4_nat_be, &first);
  if (!all->count || !target) return NO_BACKEND;
  end->address = mapped(target->addr);
  end->port = bpf_htons(target->port);
  return TRANSLATED;
}

// Puts a service's first backend in its place.
static __always_inline enum lookup translate(struct end *end) {
  if (!is_ipv4(&end->address)) return in_cilium6(end);
  enum lookup found = in_cilium4(end);
  return found == NO_SERVICE ? in_calico(end) : found;
}

// Socket hooks. A program lets a call go on by returning 1.

struct call { __u64 socket; struct end backend; __u32 pad; };
TABLE(calls, LRU_HASH, struct call, struct end, 0);

static __always_inline struct end read_end(struct bpf_sock_addr *call, int is_ipv6) {
  struct end end = {.port = *(volatile __u32 *)&call->user_port, .proto = call->protocol};
  if (!is_ipv6) end.address = mapped(call->user_ip4);
#pragma unroll
  for (int word = 0; is_ipv6 && word < 4; word++) end.address.words[word] = *(volatile __u32 *)&call->user_ip6[word];
  return end;
}

static __always_inline void write_end(struct bpf_sock_addr *call, int is_ipv6, const struct end *end) {
  call->user_port = end->port;
  if (!is_ipv6) call->user_ip4 = end->address.words[3];
#pragma unroll
  for (int word = 0; is_ipv6 && word < 4; word++) *(volatile __u32 *)&call->user_ip6[word] = end->address.words[word];
}

static __always_inline int on_call(struct bpf_sock_addr *call, int is_ipv6) {
  struct end service = read_end(call, is_ipv6);
  struct call made = {.socket = bpf_get_socket_cookie(call), .backend = service};
  enum lookup found = translate(&made.backend);
  if (found == TRANSLATED) {
    bpf_map_update_elem(&calls, &made, &service, BPF_ANY);
    write_end(call, is_ipv6, &made.backend);
  }
  return found != NO_BACKEND;
}

static __always_inline int on_answer(struct bpf_sock_addr *call, int is_ipv6) {
  struct call made = {.socket = bpf_get_socket_cookie(call), .backend = read_end(call, is_ipv6)};
  struct end *service = bpf_map_lookup_elem(&calls, &made);
  if (service) write_end(call, is_ipv6, service);
  return 1;
}

SEC("cgroup/connect4") int balance_connect4(struct bpf_sock_addr *call) { return on_call(call, 0); }
SEC("cgroup/connect6") int balance_connect6(struct bpf_sock_addr *call) { return on_call(call, 1); }
SEC("cgroup/sendmsg4") int balance_sendmsg4(struct bpf_sock_addr *call) { return on_call(call, 0); }
SEC("cgroup/sendmsg6") int balance_sendmsg6(struct bpf_sock_addr *call) { return on_call(call, 1); }
SEC("cgroup/recvmsg4") int balance_recvmsg4(struct bpf_sock_addr *call) { return on_answer(call, 0); }
SEC("cgroup/recvmsg6") int balance_recvmsg6(struct bpf_sock_addr *call) { return on_answer(call, 1); }

// Links.

// The values of `Delivery` in the agent.
enum delivery { BY_PEER, BY_EGRESS, BY_ROUTES };
struct pod { __u32 link; __u8 mac[ETH_ALEN], delivery, undoes_on_way; };
TABLE(pods, HASH, struct address, struct pod, 0);
// The addresses that policy keeps packets from, and those that XDP takes none from.
TABLE(denied, HASH, struct address, __u8, 0);
TABLE(isolated, HASH, struct address, __u8, 0);
TABLE(blocked, HASH, struct address, __u8, 0);
// What a packet with these ends is to have as its source.
TABLE(replies, LRU_HASH, struct ends, struct end, 0);
// The addresses whose packets a transparent proxy on the node takes.
TABLE(proxied, HASH, struct address, __u8, 0);
// The address that each pod leaves the node with, and what a packet with these ends is to have as its destination.
TABLE(masquerades, HASH, struct address, struct address, 0);
TABLE(masqueraded, LRU_HASH, struct ends, struct end, 0);
TABLE(stages, PROG_ARRAY, __u32, __u32, 0);

enum { POLICY = 133, SERVICE_IS_EMPTY = 158, CLIENT_IDENTITY = 4711, SERVER_IDENTITY = 4712 };

// An ip rule gives packets with this mark a local route.
enum { TO_PROXY = 0x200 };

SEC("classifier") int last_stage(struct __sk_buff *packet) { return TC_ACT_SHOT; }

// `receiver` is the endpoint whose ingress policy drops it, or 0.
static __always_inline int drop_for(struct __sk_buff *packet, __u32 reason, __u32 receiver) {
  packet->cb[0] = CLIENT_IDENTITY;
  packet->cb[1] = SERVER_IDENTITY;
  packet->cb[2] = reason;
  packet->cb[3] = receiver;
  packet->cb[4] = TC_ACT_SHOT;
  bpf_tail_call(packet, &stages, 0);
  return TC_ACT_SHOT;
}

static __always_inline int drop(struct __sk_buff *packet, __u32 reason) { return drop_for(packet, reason, 0); }

static __always_inline int parse(struct __sk_buff *packet, struct ends *ends) {
  __be16 ports[2];
  __u32 ports_at;
  if (packet->protocol == bpf_htons(ETH_P_IP)) {
    struct iphdr header;
    if (bpf_skb_load_bytes(packet, ETH_HLEN, &header, sizeof header)) return 0;
    *ends = (struct ends){{mapped(header.saddr), 0, header.protocol}, {mapped(header.daddr), 0, header.protocol}};
    ports_at = ETH_HLEN + sizeof header;
  } else {
    struct ipv6hdr header;
    if (packet->protocol != bpf_htons(ETH_P_IPV6) || bpf_skb_load_bytes(packet, ETH_HLEN, &header, sizeof header)) return 0;
    *ends = (struct ends){{*(struct address *)&header.saddr, 0, header.nexthdr}, {*(struct address *)&header.daddr, 0, header.nexthdr}};
    ports_at = ETH_HLEN + sizeof header;
  }
  if (bpf_skb_load_bytes(packet, ports_at, ports, sizeof ports)) return 0;
  ends->source.port = ports[0];
  ends->destination.port = ports[1];
  return ends->source.proto == IPPROTO_TCP || ends->source.proto == IPPROTO_UDP;
}

// `which` is 0 for the source, and 1 for the destination.
static __always_inline void rewrite(struct __sk_buff *packet, int which, struct end *old, struct end *new) {
  int has_ipv4 = is_ipv4(&old->address), is_udp = old->proto == IPPROTO_UDP;
  __u32 ports_at = ETH_HLEN + (has_ipv4 ? sizeof(struct iphdr) : sizeof(struct ipv6hdr));
  __u32 sum_at = ports_at + (is_udp ? 6 : 16), flags = is_udp ? BPF_F_MARK_MANGLED_0 : 0;
  __u32 change = bpf_csum_diff(old->address.words, 16, new->address.words, 16, 0);
  bpf_l4_csum_replace(packet, sum_at, 0, change, flags | BPF_F_PSEUDO_HDR);
  bpf_l4_csum_replace(packet, sum_at, old->port, new->port, flags | sizeof new->port);
  bpf_skb_store_bytes(packet, ports_at + 2 * which, &new->port, sizeof new->port, 0);
  if (has_ipv4) {
    bpf_l3_csum_replace(packet, ETH_HLEN + 10, 0, change, 0);
    bpf_skb_store_bytes(packet, ETH_HLEN + 12 + 4 * which, &new->address.words[3], 4, 0);
  } else {
    bpf_skb_store_bytes(packet, ETH_HLEN + 8 + 16 * which, &new->address, 16, 0);
  }
}

static __always_inline void undo(struct __sk_buff *packet, struct ends *ends) {
  struct end *service = bpf_map_lookup_elem(&replies, ends);
  if (service) rewrite(packet, 0, &ends->source, service);
}

enum origin { FROM_LINK, FROM_NODE };

static __always_inline int forward(struct __sk_buff *packet, enum origin origin) {
  struct ends ends;
  if (!parse(packet, &ends)) return TC_ACT_OK;
  struct ends reply = {ends.destination, ends.source};
  enum lookup found = translate(&reply.source);
  if (found == NO_BACKEND) return drop(packet, SERVICE_IS_EMPTY);
  if (found == TRANSLATED) {
    bpf_map_update_elem(&replies, &reply, &ends.destination, BPF_ANY);
    rewrite(packet, 1, &ends.destination, &reply.source);
    ends.destination = reply.source;
  }
  if (bpf_map_lookup_elem(&denied, &ends.destination.address)) return drop(packet, POLICY);
  if (origin == FROM_LINK &&
      (bpf_map_lookup_elem(&proxied, &ends.destination.address) || bpf_map_lookup_elem(&proxied, &ends.source.address))) {
    packet->mark = TO_PROXY;
    return TC_ACT_OK;
  }
  struct pod *pod = bpf_map_lookup_elem(&pods, &ends.destination.address);
  if (!pod) return TC_ACT_OK;
  if (bpf_map_lookup_elem(&isolated, &ends.destination.address)) return drop_for(packet, POLICY, pod->link);
  if (pod->undoes_on_way) undo(packet, &ends);
  if (pod->delivery == BY_ROUTES) return TC_ACT_OK;
  bpf_skb_store_bytes(packet, 0, pod->mac, ETH_ALEN, 0);
  // Only an ingress program can redirect to a link's peer.
  return pod->delivery == BY_PEER && origin == FROM_LINK ? bpf_redirect_peer(pod->link, 0) : bpf_redirect(pod->link, 0);
}

// The same program under the names that tell a product.
SEC("classifier") int forward_from_pod(struct __sk_buff *packet) { return forward(packet, FROM_LINK); }
SEC("classifier") int cil_from_container(struct __sk_buff *packet) { return forward(packet, FROM_LINK); }
SEC("classifier") int cali_tc_preamble(struct __sk_buff *packet) { return forward(packet, FROM_LINK); }

// At the egress of the link by which the node's own stack sends to pods.
SEC("classifier") int cil_from_host(struct __sk_buff *packet) { return forward(packet, FROM_NODE); }

// The two sides of the uplink. The first masquerades, and chooses another port as it does so.
SEC("classifier") int cil_to_netdev(struct __sk_buff *packet) {
  struct ends ends;
  if (!parse(packet, &ends)) return TC_ACT_OK;
  struct address *address = bpf_map_lookup_elem(&masquerades, &ends.source.address);
  if (!address) return TC_ACT_OK;
  struct ends reply = {ends.destination, {*address, ends.source.port ^ bpf_htons(0x100), ends.source.proto}};
  bpf_map_update_elem(&masqueraded, &reply, &ends.source, BPF_ANY);
  rewrite(packet, 0, &ends.source, &reply.destination);
  return TC_ACT_OK;
}

SEC("classifier") int cil_from_netdev(struct __sk_buff *packet) {
  struct ends ends;
  if (!parse(packet, &ends)) return TC_ACT_OK;
  struct end *pod = bpf_map_lookup_elem(&masqueraded, &ends);
  if (pod) rewrite(packet, 1, &ends.destination, pod);
  return forward(packet, FROM_LINK);
}

SEC("classifier") int guard_pod(struct __sk_buff *packet) {
  struct ends ends;
  if (!parse(packet, &ends)) return TC_ACT_OK;
  if (bpf_map_lookup_elem(&blocked, &ends.source.address)) return drop(packet, POLICY);
  undo(packet, &ends);
  return TC_ACT_OK;
}

SEC("xdp") int screen_uplink(struct xdp_md *frame) {
  struct ethhdr *link = (void *)(long)frame->data;
  struct iphdr *header = (void *)(link + 1);
  if ((void *)(header + 1) > (void *)(long)frame->data_end || link->h_proto != bpf_htons(ETH_P_IP)) return XDP_PASS;
  struct address source = mapped(header->saddr);
  return bpf_map_lookup_elem(&blocked, &source) ? XDP_DROP : XDP_PASS;
}

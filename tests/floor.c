// Programs that do nothing, and one that only records packets. On viptrace's hooks, they show the benchmark what
// the hooks alone cost, and what any tracer has to add.
#include <linux/bpf.h>
#include <linux/pkt_cls.h>

#include <bpf/bpf_helpers.h>

char LICENSE[] SEC("license") = "Dual MIT/GPL";

SEC("classifier") int on_link(void *context) { return TC_ACT_UNSPEC; }
SEC("raw_tp") int on_tracepoint(void *context) { return 0; }
SEC("kprobe") int on_function(void *context) { return 0; }

struct {
  __uint(type, BPF_MAP_TYPE_RINGBUF);
  __uint(max_entries, 16 << 20);
} sightings SEC(".maps");

struct sighting {
  __u64 time;
  __u32 link;
  // Ethernet's, IPv4's and UDP's.
  __u8 headers[42];
};

SEC("classifier") int on_link_recording(struct __sk_buff *packet) {
  struct sighting *sighting = bpf_ringbuf_reserve(&sightings, sizeof *sighting, 0);
  if (sighting) {
    sighting->time = bpf_ktime_get_ns();
    sighting->link = packet->ifindex;
    bpf_skb_load_bytes(packet, 0, sighting->headers, sizeof sighting->headers);
    bpf_ringbuf_submit(sighting, BPF_RB_NO_WAKEUP);
  }
  return TC_ACT_UNSPEC;
}

// Programs that do nothing. On viptrace's hooks, they show the benchmark what the hooks alone cost.
#include <linux/bpf.h>
#include <linux/pkt_cls.h>

#include <bpf/bpf_helpers.h>

char LICENSE[] SEC("license") = "Dual MIT/GPL";

SEC("classifier") int on_link(void *context) { return TC_ACT_UNSPEC; }
SEC("raw_tp") int on_tracepoint(void *context) { return 0; }
SEC("kprobe") int on_function(void *context) { return 0; }

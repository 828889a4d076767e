//! A ruleset as the kernel gives it, through to its text and to what it does with a packet.
#![no_main]

use tracer_netfilter::{CounterState, DropOrigin, NfHook, PacketInfo, Ruleset};

const HOOKS: [NfHook; 6] = [
    NfHook::Ingress,
    NfHook::Prerouting,
    NfHook::Input,
    NfHook::Forward,
    NfHook::Output,
    NfHook::Postrouting,
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some(ruleset) = Ruleset::from_fuzz_input(bytes) else { return };
    for (backend, count) in ruleset.backends() {
        assert_eq!(ruleset.rules(backend).count(), count);
    }
    ruleset.services();
    ruleset.cluster_cidrs();
    for ends in [["10.244.1.2:40000", "10.96.0.10:80"], ["[fd00::2]:40000", "[fd00::1]:53"]] {
        let [src, dst] = ends.map(|end| end.parse().expect("it is an address"));
        let packet =
            PacketInfo { in_interface: Some("eth0".into()), ..PacketInfo::new(6, src, dst) };
        ruleset.explain_nat(&packet);
        ruleset.explain_drop(&packet, &HOOKS, DropOrigin::Netfilter, |ids| {
            vec![CounterState::Unknown; ids.len()]
        });
    }
});

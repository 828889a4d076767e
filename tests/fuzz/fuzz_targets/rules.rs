//! A ruleset as the kernel gives it, through to its text and to what it does with a packet.
#![no_main]

use tracer_netfilter::{DropOrigin, NfHook, PacketInfo, Rulebook};

const HOOKS: [NfHook; 6] =
    [NfHook::Ingress, NfHook::Prerouting, NfHook::Input, NfHook::Forward, NfHook::Output, NfHook::Postrouting];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some(mut book) = Rulebook::from_fuzz_input(bytes) else { return };
    for (backend, count) in book.backends() {
        assert_eq!(book.rules(backend).count(), count);
    }
    book.services();
    book.cluster_cidrs();
    for ends in [["10.244.1.2:40000", "10.96.0.10:80"], ["[fd00::2]:40000", "[fd00::1]:53"]] {
        let [src, dst] = ends.map(|end| end.parse().expect("it is an address"));
        let packet = PacketInfo { in_interface: Some("eth0".into()), ..PacketInfo::new(6, src, dst) };
        book.explain_nat(&packet);
        book.explain_drop(&packet, &HOOKS, DropOrigin::Netfilter);
    }
});

//! A netlink message about an interface or an address.

#![no_main]

// These modules are private to viptrace, and need nothing else of it.
#[expect(dead_code, reason = "no address is read here")]
#[path = "../../../crates/collect/src/netlink/fields.rs"]
mod fields;
#[path = "../../../crates/collect/src/netlink/names.rs"]
mod names;

libfuzzer_sys::fuzz_target!(|message: &[u8]| {
    if let Some(text) = names::with_utf8_names(message) {
        assert!(
            text.iter()
                .zip(message)
                .all(|(new, old)| new == old || (*new == b'?' && !old.is_ascii()))
        );
    }
});

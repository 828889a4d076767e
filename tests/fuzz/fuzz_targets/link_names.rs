//! A netlink message about an interface or an address.

#![no_main]

// The module is private to viptrace, and needs nothing else of it.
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

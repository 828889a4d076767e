//! A DNS message.
#![no_main]

use tracer_model::packet::Dns;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(dns) = Dns::parse(bytes) {
        assert!(dns.name.bytes().all(|byte| byte.is_ascii_graphic()));
    }
});

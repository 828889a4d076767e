//! A packet, after a byte that says where its inner packet starts.
#![no_main]

use tracer_model::packet::Headers;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [inner_at, bytes @ ..] = input else { return };
    let inner_at = (*inner_at != 0).then_some(u16::from(*inner_at));
    if let Some(headers) = Headers::parse(bytes, inner_at, 64) {
        assert!(usize::from(headers.end) <= bytes.len() && headers.payload <= headers.length);
        headers.dns(bytes);
    }
});

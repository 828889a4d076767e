//! The targets of a command line.
#![no_main]

use tracer_model::cluster::{Directory, Target};

libfuzzer_sys::fuzz_target!(|text: &str| {
    for target in Target::parse_list(text, None).unwrap_or_default() {
        assert_eq!(Directory::default().select(&target).is_ok(), !target.is_name());
    }
});

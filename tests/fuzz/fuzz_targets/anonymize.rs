//! A capture, through the anonymizer's own readers of packets, DNS and rule text, to a new capture.
#![no_main]

use std::io::{Cursor, sink};

use tracer_capture::{
    Reader, Writer,
    anonymize::{Anonymizer, Key},
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let key = Key::from_secret(&[0; Key::MIN_SECRET]).expect("the secret is long enough");
    let (anonymizer, mut writer) = (Anonymizer::new(key), Writer::new(sink()));
    let records = Reader::new(Cursor::new(bytes.to_vec())).map_while(Result::ok);
    // A record that has grown past the format's limit is an error, and no fault.
    let _ = records.filter_map(|it| anonymizer.record(it)).try_for_each(|it| writer.write(&it));
});

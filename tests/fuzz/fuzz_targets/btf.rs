//! A kernel's BTF, and the same bytes as a module's on top of it.
#![no_main]

// The module is private to viptrace, and needs nothing else of it.
#[expect(dead_code, reason = "no file is read here")]
#[path = "../../../crates/collect/src/probe/btf.rs"]
mod btf;

use btf::Btf;

fn ask(btf: &Btf) -> Option<u32> {
    btf.enumeration("a");
    btf.parameter("a", "b");
    btf.functions_taking("a").for_each(drop);
    let outer = btf.structure("a")?;
    let field = outer.field("b.c").or(outer.field("b"))?;
    Some(field.offset() ^ field.bits ^ field.kind.element()?.size())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some(kernel) = Btf::index(bytes.to_vec(), None) else { return };
    ask(&kernel);
    ask(&Btf::index(bytes.to_vec(), Some(&kernel)).expect("a base changes no offset"));
});

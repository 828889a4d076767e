//! Sets `cfg(live)` where the probes can be built in: the `live` feature, on Linux. Links libpcap and sets
//! `cfg(libpcap)` where that is installed, so that everything but `-f` builds with Rust alone.

use std::{env, path::PathBuf, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(live, libpcap)");
    let system = env::var("CARGO_CFG_TARGET_OS").unwrap_or_default();
    if system == "linux" && env::var_os("CARGO_FEATURE_LIVE").is_some() {
        println!("cargo::rustc-cfg=live");
    }
    if system == "macos" || find_libpcap() {
        println!("cargo::rustc-cfg=libpcap");
    } else {
        println!(
            "cargo::warning=libpcap-dev is not installed, so this build will take no pcap expressions"
        );
    }
}

fn find_libpcap() -> bool {
    let is_static =
        env::var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|all| all.contains("crt-static"));
    let file = if is_static { "libpcap.a" } else { "libpcap.so" };
    let linker = env::var_os("RUSTC_LINKER").unwrap_or("cc".into());
    let answer = Command::new(linker).arg(format!("-print-file-name={file}")).output();
    let path = PathBuf::from(
        answer.map(|it| String::from_utf8_lossy(&it.stdout).trim().to_owned()).unwrap_or_default(),
    );
    // Installing it adds to /usr/include. Watching a file that is missing would build the crate anew each time.
    println!(
        "cargo::rerun-if-changed={}",
        if path.is_absolute() { path.display().to_string() } else { "/usr/include".to_owned() }
    );
    path.is_absolute()
}

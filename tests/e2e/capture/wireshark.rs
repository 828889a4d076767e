//! The Wireshark plugin, in tshark.

use std::fs;

use anyhow::{Result, ensure};
use viptrace_tests::capture::Folder;
use viptrace_tests::lab::{Lab, Role};

use crate::{Test, case, fetch, lab};

const PLUGIN: &str = include_str!("../../../deploy/viptrace.lua");

pub(super) fn tests() -> Vec<Test> {
    vec![case!(steps_rules_and_names_are_fields)]
}

/// tshark runs no script for root, so the capture is opened as another user.
pub(crate) fn fields(folder: &Folder, file: &str, filter: &str, fields: &str) -> Result<String> {
    fs::write(folder.path("viptrace.lua"), PLUGIN)?;
    folder.run("chmod -R a+rX .")?;
    let user = "setpriv --reuid=65534 --regid=65534 --clear-groups env HOME=.";
    let fields: String = fields.split(' ').flat_map(|name| [" -e ", name]).collect();
    folder.run(&format!(
        "{user} tshark -n2 -X lua_script:viptrace.lua -r {file} -Y {filter} -T fields{fields}"
    ))
}

fn steps_rules_and_names_are_fields() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.iptables("filter", "-I FORWARD -p udp -m comment --comment quarantine -j DROP")?;
    let folder = Folder::new(&lab)?;
    let tracer = folder.record(&lab, Role::Node, "a", "{shop}")?;
    fetch(&lab)?;
    lab.client().datagrams("{shop}:514")?.send(b"never arrives")?;
    tracer.stop()?;
    folder.run("mergecap -w b.pcapng a.pcapng")?;

    for (filter, names, wanted) in [
        (
            r#"viptrace.step=="drop""#,
            "viptrace.node viptrace.reason viptrace.rule",
            "a\tNETFILTER_DROP\tfilter/FORWARD \"quarantine\"",
        ),
        (r#"viptrace.rule~"KUBE-SEP"&&tcp"#, "viptrace.nat viptrace.link", "dnat\tcaliapi"),
        (
            r#"viptrace.service=="retail/shop""#,
            "viptrace.step viptrace.link",
            "ingress\tcaliclient",
        ),
        (
            r#"viptrace.note=="link""#,
            "_ws.col.Protocol _ws.col.Info",
            "viptrace\tNote: link caliapi",
        ),
    ] {
        let shown = fields(&folder, "b.pcapng", filter, names)?;
        ensure!(
            shown.lines().any(|line| line.starts_with(wanted)),
            "{filter} gave\n{shown}and not {wanted}"
        );
    }
    let faults = fields(
        &folder,
        "b.pcapng",
        r#"_ws.lua.error||viptrace.note=="damaged"||!viptrace"#,
        "frame.number",
    )?;
    ensure!(faults.is_empty(), "it cannot read the frames {faults}");
    Ok(())
}

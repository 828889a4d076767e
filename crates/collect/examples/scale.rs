//! Measures reading and evaluating kube-proxy's rules for many services, in a private network namespace.
//!
//! Usage, as root: `scale iptables-nft|iptables-legacy|nft SERVICES`

use std::error::Error;
use std::io::{self, BufWriter, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tracer_collect::LiveRuleset;
use tracer_netfilter::PacketInfo;

const ENDPOINTS: u32 = 3;

fn vip(service: u32) -> Ipv4Addr {
    (0x0a60_0000 + service).into()
}

fn pod(service: u32, endpoint: u32) -> Ipv4Addr {
    (0x0af4_0000 + service * ENDPOINTS + endpoint).into()
}

/// Above 1,000 endpoints, kube-proxy comments only the rules of `KUBE-SERVICES`.
fn iptables(out: &mut dyn Write, services: u32) -> io::Result<()> {
    writeln!(out, "*nat\n:KUBE-SERVICES - [0:0]\n:KUBE-MARK-MASQ - [0:0]")?;
    writeln!(out, "-A PREROUTING -j KUBE-SERVICES\n-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000")?;
    for s in 0..services {
        let (chain, name) = (format!("KUBE-SVC-{s:016}"), format!("shop/web-{s}:http"));
        let comment = format!("-m comment --comment \"{name} cluster IP\"");
        let to = format!("-d {} -p tcp -m tcp --dport 80", vip(s));
        writeln!(out, ":{chain} - [0:0]\n-A KUBE-SERVICES {to} {comment} -j {chain}")?;
        writeln!(out, "-A {chain} ! -s 10.244.0.0/16 {to} -j KUBE-MARK-MASQ")?;
        for e in 0..ENDPOINTS {
            let (sep, pod) = (format!("KUBE-SEP-{s:015}{e}"), pod(s, e));
            let pick = match ENDPOINTS - e {
                1 => String::new(),
                left => format!("-m statistic --mode random --probability 0.{}", 1000 / left),
            };
            writeln!(out, ":{sep} - [0:0]")?;
            writeln!(out, "-A {chain} {pick} -j {sep}")?;
            writeln!(out, "-A {sep} -s {pod} -j KUBE-MARK-MASQ")?;
            writeln!(out, "-A {sep} -p tcp -m tcp -j DNAT --to {pod}:8080")?;
        }
    }
    writeln!(out, "COMMIT")
}

fn nftables(out: &mut dyn Write, services: u32) -> io::Result<()> {
    let (chain, rule) = ("add chain kube-proxy", "add rule kube-proxy");
    writeln!(out, "add table kube-proxy\n{chain} mark-for-masquerade")?;
    writeln!(
        out,
        "add map kube-proxy service-ips {{ type ipv4_addr . inet_proto . inet_service : verdict; }}"
    )?;
    writeln!(out, "{chain} enter {{ type nat hook prerouting priority -100; }}")?;
    writeln!(out, "{rule} enter ip daddr . meta l4proto . th dport vmap @service-ips")?;
    for s in 0..services {
        let (service, mut picks) = (format!("service-HASH-shop/web-{s}/tcp/http"), String::new());
        for e in 0..ENDPOINTS {
            let (name, pod) = (format!("endpoint-HASH{e}-shop/web-{s}/tcp/http"), pod(s, e));
            writeln!(out, "{chain} {name}\n{rule} {name} ip saddr {pod} jump mark-for-masquerade")?;
            writeln!(out, "{rule} {name} meta l4proto tcp dnat to {pod}:8080")?;
            picks += &format!("{e} : goto {name}, ");
        }
        writeln!(out, "{chain} {service}")?;
        writeln!(out, "{rule} {service} ip saddr != 10.244.0.0/16 jump mark-for-masquerade")?;
        writeln!(out, "{rule} {service} numgen random mod {ENDPOINTS} vmap {{ {picks} }}")?;
        writeln!(
            out,
            "add element kube-proxy service-ips {{ {} . tcp . 80 : goto {service} }}",
            vip(s)
        )?;
    }
    Ok(())
}

fn load(
    tool: &str,
    rules: impl Fn(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Box<dyn Error>> {
    let mut command =
        Command::new(if tool == "nft" { tool.into() } else { format!("{tool}-restore") });
    command.args(if tool == "nft" { &["-f", "-"][..] } else { &["--wait"] });
    let mut child = command.stdin(Stdio::piped()).spawn()?;
    rules(&mut BufWriter::new(child.stdin.take().ok_or("no pipe")?))?;
    if child.wait()?.success() { Ok(()) } else { Err(format!("{tool} failed").into()) }
}

fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid timespec for the kernel to fill.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn timed<T>(what: &str, times: u32, mut work: impl FnMut() -> T) -> T {
    let (start, busy) = (Instant::now(), processor_time());
    (1..times).for_each(|_| drop(work()));
    let result = work();
    let (each, busy) = (start.elapsed() / times, (processor_time() - busy) / times);
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default();
    println!("{what:20} {each:>10.1?} elapsed {busy:>10.1?} busy   peak resident {}", peak.trim());
    result
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, tool, services] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: scale iptables-nft|iptables-legacy|nft SERVICES".into());
    };
    let services = u32::from(services.parse::<std::num::NonZeroU16>()?.get());
    // SAFETY: unshare takes no pointer, and this program has one thread.
    if unsafe { libc::unshare(libc::CLONE_NEWNET) } != 0 {
        return Err(format!("{}; run as root", io::Error::last_os_error()).into());
    }
    load(
        tool,
        |out| if tool == "nft" { nftables(out, services) } else { iptables(out, services) },
    )?;

    let mut ruleset = timed("read", 1, LiveRuleset::read)?;
    timed("refresh, unchanged", 20, || ruleset.refresh())?;
    let client = SocketAddr::from((pod(0, 0), 40000));
    let mut packet = PacketInfo::new(6, client, (vip(services - 1), 80).into());
    packet.ct_reply = Some(((pod(services - 1, 1), 8080).into(), client));
    timed("explain_nat", 1000, || ruleset.explain_nat(&packet)).dnat.ok_or("no DNAT found")?;
    let found = timed("services", 1, || ruleset.services().len());
    for n in 0..3 {
        let change = if tool == "nft" { "add chain kube-proxy" } else { "-t nat -N" };
        Command::new(tool).args(change.split(' ')).arg(format!("more{n}")).status()?;
        timed("refresh, changed", 1, || ruleset.refresh())?
            .then_some(())
            .ok_or("no change seen")?;
    }
    println!("{found} services, rules: {:?}", ruleset.backends());
    Ok(())
}

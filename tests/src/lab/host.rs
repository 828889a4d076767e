//! One machine or pod of the lab: a network namespace.
//!
//! The namespace has no name and lives only as long as a thread, descriptor or socket refers to it. So
//! labs cannot collide, and even a killed test leaves nothing behind.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use nix::sched::{CloneFlags, setns, unshare};

use super::Family;

/// A new namespace inherits some of these from the machine. By default a new interface repeats its MLD reports
/// for a second or more, and they would fall into a test's trace.
const BASELINE: &str = "
    ipv4/ip_forward=0 ipv4/icmp_ratelimit=0 ipv6/icmp/ratelimit=0
    ipv4/conf/all/rp_filter=0 ipv4/conf/default/rp_filter=0
    ipv4/conf/all/send_redirects=0 ipv4/conf/default/send_redirects=0
    ipv4/conf/all/arp_ignore=1 ipv4/conf/all/arp_announce=2
    ipv4/conf/all/promote_secondaries=1
    ipv6/conf/default/accept_dad=0 ipv6/conf/default/router_solicitations=0
    ipv6/conf/default/mldv2_unsolicited_report_interval=1";

pub struct Host {
    namespace: File,
    /// A thread stays in a namespace that the lab made until this is dropped, as a pod's pause container does.
    _resident: Option<Sender<()>>,
    pub family: Family,
}

impl Host {
    pub fn new(family: Family) -> Result<Self> {
        let (resident, dropped) = mpsc::channel();
        let namespace = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).context("the lab needs root to make namespaces")?;
            thread::spawn(move || dropped.recv());
            Ok(File::open("/proc/thread-self/ns/net")?)
        })?;
        let host = Self { namespace, _resident: Some(resident), family };
        host.sysctl(&format!("{BASELINE} ipv6/conf/default/disable_ipv6={}", family.pick(1, 0)))?;
        Ok(host)
    }

    /// A namespace that something else made and set up.
    pub fn existing(path: &Path, family: Family) -> Result<Self> {
        Ok(Self { namespace: File::open(path)?, _resident: None, family })
    }

    /// Runs `work` inside the namespace. Sockets and children that it makes stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            setns(&self.namespace, CloneFlags::CLONE_NEWNET)?;
            work()
        })
    }

    /// What `ip` accepts after `netns`.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.namespace.as_raw_fd())
    }

    /// Sets each `path=value`, with the path below `/proc/sys/net`.
    pub fn sysctl(&self, sysctls: &str) -> Result<()> {
        self.enter(|| {
            for sysctl in self.family.expand(sysctls).split_whitespace() {
                let (path, value) = sysctl.split_once('=').context("a sysctl needs a value")?;
                let hint = if path.starts_with("bridge/") { ": modprobe br_netfilter" } else { "" };
                fs::write(format!("/proc/sys/net/{path}"), value)
                    .with_context(|| format!("cannot set net/{sysctl}{hint}"))?;
            }
            Ok(())
        })
    }

    /// Runs `ip` commands, one a line, in one process.
    pub fn ip(&self, commands: &str) -> Result<()> {
        self.feed("ip -batch -", commands).map(drop)
    }

    /// Adds to one of its own tables. Each line is as `iptables-restore` takes it.
    pub fn iptables(&self, table: &str, lines: &str) -> Result<()> {
        self.feed("{ip}tables-nft-restore --noflush", &format!("*{table}\n{lines}\nCOMMIT"))
            .map(drop)
    }

    /// Runs a command whose words hold no spaces, and returns its output.
    pub fn run(&self, command: &str) -> Result<String> {
        self.feed(command, "")
    }

    /// Like [`Self::run`], with lines for its standard input.
    pub fn feed(&self, command: &str, input: &str) -> Result<String> {
        let command = self.family.expand(command);
        let input = self.family.expand(input);
        let input: String = input.lines().flat_map(|line| [line.trim(), "\n"]).collect();
        let mut words = command.split_whitespace();
        let program = words.next().context("an empty command")?;
        let mut child = self.enter(|| {
            let mut child = Command::new(program);
            child.args(words).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
            child.spawn().with_context(|| format!("cannot start {program}"))
        })?;
        let written = child.stdin.take().context("no pipe")?.write_all(input.as_bytes());
        let output = child.wait_with_output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{command}` failed: {complaint}{input}");
        written?;
        Ok(String::from_utf8(output.stdout)?)
    }

    /// The kernel finishes bringing interfaces and IPv6 addresses up in the background.
    pub(super) fn is_settled(&self) -> Result<bool> {
        const TENTATIVE: u32 = 0x40;
        self.enter(|| {
            let carrying = getifaddrs()?.all(|link| {
                link.flags.contains(InterfaceFlags::IFF_RUNNING)
                    || !link.flags.contains(InterfaceFlags::IFF_UP)
            });
            let addresses = fs::read_to_string("/proc/thread-self/net/if_inet6")?;
            let mut flags = addresses.lines().filter_map(|line| line.split_whitespace().nth(4));
            let usable = |hex| u32::from_str_radix(hex, 16).is_ok_and(|bits| bits & TENTATIVE == 0);
            Ok(carrying && flags.all(usable))
        })
    }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| scope.spawn(work).join().unwrap_or_else(|why| panic::resume_unwind(why)))
}

//! `viptrace top`, in a real terminal.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use viptrace_tests::capture::Folder;
use viptrace_tests::lab::{Attachment, DEADLINE, Lab, Role};
use viptrace_tests::proxy::Rules;
use viptrace_tests::tracer::Tracer;

use crate::{Test, case, fetch, lab};

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(from_a_backend_to_its_finding),
        case!(with_no_target_it_counts_requests_and_lists_clients),
        case!(the_terminal_is_restored_after, Signal::SIGTERM),
        case!(the_terminal_is_restored_after, Signal::SIGHUP),
        case!(it_ends_with_its_terminal),
        case!(a_pipe_is_refused),
    ]
}

/// A tmux server of its own, on the lab's node.
struct Terminal<'a> {
    lab: &'a Lab,
    folder: &'a Folder,
    socket: &'static str,
}

impl<'a> Terminal<'a> {
    /// Afterwards its shell says how viptrace ended, and whether the terminal's modes are as they were.
    fn open(
        lab: &'a Lab,
        folder: &'a Folder,
        socket: &'static str,
        arguments: &str,
    ) -> Result<Self> {
        let script = format!(
            r#"cd {}; export KUBECONFIG=/dev/null NO_COLOR=1; unset KUBERNETES_SERVICE_HOST; modes=$(stty -g)
            timeout --foreground 600 sh -c 'echo $$ >pid; exec {} top {arguments}'
            echo "status $?, $([ "$modes" = "$(stty -g)" ] && echo restored)"; sleep 100"#,
            folder.path("").display(),
            Tracer::binary()?.display(),
        );
        fs::write(folder.path("script"), script)?;
        let terminal = Self { lab, folder, socket };
        terminal
            .tmux(&format!("new-session -d -x80 -y24 sh {}", folder.path("script").display()))?;
        terminal.shows("q quit")?;
        Ok(terminal)
    }

    fn tmux(&self, command: &str) -> Result<String> {
        self.lab.node().run(&format!(
            "tmux -u -f /dev/null -S {} {command}",
            self.folder.path(self.socket).display()
        ))
    }

    fn until(&self, what: &str, test: impl Fn(&str) -> bool) -> Result<String> {
        let start = Instant::now();
        loop {
            let screen = self.tmux("capture-pane -p")?;
            if test(&screen) {
                return Ok(screen);
            }
            ensure!(start.elapsed() < DEADLINE, "wanted {what} on\n{screen}");
            thread::sleep(Duration::from_millis(100));
        }
    }

    fn shows(&self, text: &str) -> Result<String> {
        let text = self.lab.family.expand(text);
        self.until(&text, |screen| screen.contains(&text))
    }

    fn press(&self, keys: &str, text: &str) -> Result<String> {
        self.tmux(&format!("send-keys {keys}"))?;
        self.shows(text)
    }

    fn pid(&self) -> Result<Pid> {
        Ok(Pid::from_raw(fs::read_to_string(self.folder.path("pid"))?.trim().parse()?))
    }

    fn is_restored(&self) -> Result<()> {
        self.shows("status 0, restored")?;
        let flag = |name: &str| self.tmux(&format!("display-message -p #{}{name}{}", '{', '}'));
        ensure!(
            flag("alternate_on")? == "0\n" && flag("cursor_flag")? == "1\n",
            "the screen is not as it was"
        );
        Ok(())
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        // It may have ended by itself.
        let _ = self.tmux("kill-server");
    }
}

fn from_a_backend_to_its_finding() -> Result<()> {
    let lab = lab(|lab| {
        lab.routed()?;
        lab.add_pod(Role::Spare, Attachment::Routed)?;
        lab.sync(Rules::to(&["{api}", "{spare}"]))
    })?;
    lab.iptables("filter", "-I FORWARD -d {spare} -p tcp -j REJECT")?;
    let folder = Folder::new(&lab)?;
    let terminal = Terminal::open(&lab, &folder, "live", "")?;
    lab.client().resolve("{resolver}:53", 1)?;
    ensure!(
        (0..6).filter(|_| fetch(&lab).is_ok()).count() == 3,
        "wanted half of the calls to fail"
    );
    terminal.shows("in 3 flows")?;
    let screen = terminal.until("the failing backend first", |screen| {
        let order = ["retail/shop", "{spare}:8443", "{api}:8443", "infra/resolver"]
            .map(|it| screen.find(&lab.family.expand(it)));
        order[0].is_some() && order.is_sorted()
    })?;
    ensure!(
        !terminal.tmux("capture-pane -pe")?.contains("[31m"),
        "NO_COLOR got colour on\n{screen}"
    );

    terminal.press("p", "PAUSED")?;
    lab.client().ping("{api}")?;
    terminal.press("Down Enter", "Flows to retail/shop")?;
    terminal.press("Enter", "dnat → {spare}:8443")?;
    terminal.press("End", "fix: ")?;
    terminal.press("s", "Saved viptrace-1.pcapng")?;
    let saved = folder.read("viptrace-1.pcapng")?;
    saved.has(json!({"type": "summary", "flows": 1, "findings": [{"severity": "error"}]}))?;
    terminal.press("BSpace BSpace", "7 flows  PAUSED")?;
    terminal.press("p", "8 flows  live")?;

    terminal.tmux("send-keys / resolv Enter")?;
    terminal.until("the resolver alone", |screen| {
        screen.contains("infra/resolver") && !screen.contains("retail/shop")
    })?;
    for width in [120, 50] {
        terminal.tmux(&format!("resize-window -x{width} -y12"))?;
        terminal.until("the new width", |screen| {
            screen.lines().any(|line| line.ends_with("P99") && line.chars().count() == width)
        })?;
    }
    terminal.tmux("send-keys C-c")?;
    terminal.is_restored()?;

    let terminal = Terminal::open(&lab, &folder, "saved", "-r viptrace-1.pcapng")?;
    terminal.shows("1 flow  ended")?;
    terminal.press("Tab Enter", "Finding 1")?;
    terminal.tmux("send-keys q")?;
    terminal.is_restored()
}

fn with_no_target_it_counts_requests_and_lists_clients() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    let folder = Folder::new(&lab)?;
    let terminal = Terminal::open(&lab, &folder, "live", "")?;
    // A watch samples only the first packets of a flow.
    let mut connection = lab.client().connect("{shop}:443")?;
    (0..777).try_for_each(|_| connection.exchange(100))?;
    terminal.press("Enter", "777")?;
    terminal.press("BSpace c", "{client}").map(drop)
}

fn the_terminal_is_restored_after(signal: Signal) -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let terminal = Terminal::open(&lab, &folder, "live", "")?;
    kill(terminal.pid()?, signal)?;
    terminal.is_restored()
}

fn it_ends_with_its_terminal() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let terminal = Terminal::open(&lab, &folder, "live", "")?;
    let (pid, start) = (terminal.pid()?, Instant::now());
    drop(terminal);
    // A process that has ended has no program, though nobody may have waited for it yet.
    while fs::exists(format!("/proc/{pid}/exe"))? {
        if start.elapsed() > DEADLINE {
            kill(pid, Signal::SIGKILL)?;
            bail!("it outlives its terminal");
        }
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

fn a_pipe_is_refused() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let trace = Tracer::spawn(&lab, Tracer::command(&lab, "top")?)?.finish()?;
    trace.has_exit_code(2)?;
    trace.check(trace.status_text().contains("needs a terminal"), "it does not say why")
}

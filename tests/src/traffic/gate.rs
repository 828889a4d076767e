//! Turns conntrack's insert race, a matter of microseconds, into a certainty.

use std::io::ErrorKind;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use nfq::{Queue, Verdict};

use crate::lab::Lab;

/// Holds a new UDP flow's packet after NAT and before its entry is confirmed, until a second comes.
pub struct Gate {
    _open_while_held: Sender<()>,
}

impl Gate {
    pub fn install(lab: &Lab) -> Result<()> {
        let mut queue = lab.node().enter(|| Ok(Queue::open()?))?;
        queue.bind(3)?;
        queue.set_nonblocking(true);
        let (sender, dropped) = mpsc::channel();
        thread::spawn(move || {
            let mut held = Vec::new();
            while dropped.recv_timeout(Duration::from_millis(10)) == Err(RecvTimeoutError::Timeout)
            {
                match queue.recv() {
                    Ok(packet) => held.push(packet),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    Err(error) => return Err(error),
                }
                if held.len() == 2 {
                    for mut packet in held.drain(..) {
                        packet.set_verdict(Verdict::Accept);
                        queue.verdict(packet)?;
                    }
                }
            }
            Ok(())
        });
        lab.keep(Self { _open_while_held: sender });

        // iptables has no hook after source NAT, and not every kernel has nftables' own queue.
        lab.iptables(
            "raw",
            ":GATE -\n-A GATE -p udp -m conntrack ! --ctstatus CONFIRMED -j NFQUEUE --queue-num 3",
        )?;
        lab.nft(
            "table {ip} raw {
            chain after-nat { type filter hook postrouting priority 150; jump GATE; }
        }",
        )
    }
}

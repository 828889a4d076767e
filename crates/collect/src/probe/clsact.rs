//! Attaches the tc programs as `cls_bpf` filters on a `clsact` qdisc, for kernels without TCX.
//!
//! A filter outlives its process, so its handle holds the number of the viptrace run that added it. A run owns a number
//! for as long as it holds the abstract Unix socket of that name, which the kernel closes however the run ends. A
//! filter whose number nobody holds is a dead run's, and the next run removes it. One more bit of the handle says that
//! viptrace added the qdisc, so that whichever run takes the last filter off removes that too.

use std::{
    collections::HashMap,
    os::{
        fd::{AsFd, AsRawFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use anyhow::{Context, Result, ensure};
use aya::programs::{SchedClassifier, TcAttachType};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
};
use tracer_model::net::IfIndex;

use super::foreign::OWN_PREFIX;
use super::rtnl_backoff::RtnlBackoff;
use crate::netlink::{
    INGRESS_QDISC, Netlink, TcSide, attribute, filters, is_ingress_only, qdiscs, tc_message,
    tc_options,
};

const HANDLE_MAJOR: u16 = 0x7670;
const ADDED_QDISC: u16 = 1 << 15;
/// Among eBPF filters of one priority, the newest runs first.
const PRIORITY: u32 = 1;

pub(super) struct Clsact {
    netlink: Netlink,
    run: u16,
    _claim: UnixDatagram,
    /// The interfaces attached to, and whether viptrace added their qdisc.
    links: HashMap<IfIndex, bool>,
}

/// Takes a run's number, if no live run has it.
fn claim(run: u16) -> Option<UnixDatagram> {
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("viptrace/{run}")).ok()?).ok()
}

/// The run that a filter belongs to, if it is viptrace's.
fn owner(filter: &TcMessage) -> Option<u16> {
    let name =
        attribute!(tc_options(filter), TcOption::Bpf(TcFilterBpfOption::ProgName(it)) => it)?;
    let TcHandle { major, minor } = filter.header.handle;
    (name.starts_with(OWN_PREFIX) && major == HANDLE_MAJOR).then_some(minor & !ADDED_QDISC)
}

impl Clsact {
    pub(super) fn open() -> Result<Self> {
        let mut numbers = (1..ADDED_QDISC).filter_map(|run| Some((run, claim(run)?)));
        let (run, _claim) = numbers.next().context("too many viptrace processes are running")?;
        let mut clsact = Self { netlink: Netlink::open()?, run, _claim, links: HashMap::new() };
        let qdiscs = qdiscs(&mut clsact.netlink)?;
        for qdisc in qdiscs.iter().filter(|it| it.header.parent == INGRESS_QDISC) {
            if let Some(link) = IfIndex::new(qdisc.header.index as u32) {
                // Nothing is attached yet, so filters with this run's number are a dead run's too.
                let _ = clsact.remove(link, |owner| owner == run || claim(owner).is_some());
            }
        }
        Ok(clsact)
    }

    fn filters(&mut self, link: IfIndex) -> Result<Vec<TcMessage>> {
        let mut on = |side| filters(&mut self.netlink, link, side);
        Ok([on(TcSide::Ingress)?, on(TcSide::Egress)?].concat())
    }

    /// Fails unless the filter comes first. The filters of one priority must be of one kind and protocol.
    pub(super) fn attach(
        &mut self,
        (program, name): (&SchedClassifier, &str),
        link: IfIndex,
        side: TcAttachType,
    ) -> Result<()> {
        let added = match self.links.get(&link) {
            Some(added) => *added,
            None => self.prepare(link)?,
        };
        self.links.insert(link, added);
        let is_egress = side == TcAttachType::Egress;
        ensure!(
            added || is_egress || !is_ingress_only(&mut self.netlink, link)?,
            "its qdisc takes no egress filter"
        );
        let mut filter =
            tc_message(link, if is_egress { TcSide::Egress } else { TcSide::Ingress }.parent());
        let minor = self.run | if added { ADDED_QDISC } else { 0 };
        filter.header.handle = TcHandle { major: HANDLE_MAJOR, minor };
        filter.header.info = PRIORITY << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
        let options = [
            TcFilterBpfOption::ProgFd(program.fd()?.as_fd().as_raw_fd() as u32),
            TcFilterBpfOption::ProgName(name.to_owned()),
            TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
        ];
        filter.attributes = vec![
            TcAttribute::Kind("bpf".to_owned()),
            TcAttribute::Options(options.map(TcOption::Bpf).into()),
        ];
        let outcome =
            self.netlink.change(Message::NewTrafficFilter(filter), NLM_F_CREATE | NLM_F_EXCL);
        if outcome.is_err() && added {
            self.remove_qdisc_if_empty(link)?;
        }
        Ok(outcome?)
    }

    /// Whether this run's filters are still there, with none but other runs' ahead of them.
    pub(super) fn is_first(&mut self, link: IfIndex) -> Result<bool> {
        for side in [TcSide::Ingress, TcSide::Egress] {
            let all = filters(&mut self.netlink, link, side)?;
            if !all.iter().map_while(owner).any(|owner| owner == self.run) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(super) fn detach(&mut self, link: IfIndex) {
        let run = self.run;
        // An interface that is gone took its filters along.
        if self.links.remove(&link).is_some()
            && let Err(error) = self.remove(link, |owner| owner == run)
        {
            log::debug!("interface {}: {error:#}", link.get());
        }
    }

    /// Makes sure that the interface has a qdisc, and says whether it is viptrace's.
    fn prepare(&mut self, link: IfIndex) -> Result<bool> {
        let mut qdisc = tc_message(link, INGRESS_QDISC);
        qdisc.header.handle = TcHandle { major: INGRESS_QDISC.major, minor: 0 };
        qdisc.attributes.push(TcAttribute::Kind("clsact".to_owned()));
        match self.netlink.change(Message::NewQueueDiscipline(qdisc), NLM_F_CREATE | NLM_F_EXCL) {
            Ok(()) => Ok(true),
            Err(error) if error.raw_os_error() == Some(libc::EEXIST) => {
                Ok(self.filters(link)?.iter().any(marks_own_qdisc))
            }
            Err(error) => Err(error).context("cannot add a clsact qdisc"),
        }
    }

    /// Removes the filters of some runs. If their handles say that viptrace added the qdisc, that goes too once it is
    /// empty. If the filters are already gone, the qdisc is taken to be someone else's, and stays.
    fn remove(&mut self, link: IfIndex, is_gone: impl Fn(u16) -> bool) -> Result<()> {
        let mut added = false;
        for filter in
            self.filters(link)?.iter().filter(|filter| owner(filter).is_some_and(&is_gone))
        {
            added |= marks_own_qdisc(filter);
            let mut request = TcMessage::default();
            request.header = filter.header.clone();
            // On an ingress qdisc both sides list the same filter, so the second removal finds none.
            let _ = self.netlink.change(Message::DelTrafficFilter(request), 0);
        }
        if added { self.remove_qdisc_if_empty(link) } else { Ok(()) }
    }

    fn remove_qdisc_if_empty(&mut self, link: IfIndex) -> Result<()> {
        if self.filters(link)?.is_empty() {
            self.netlink.change(Message::DelQueueDiscipline(tc_message(link, INGRESS_QDISC)), 0)?;
        }
        Ok(())
    }
}

fn marks_own_qdisc(filter: &TcMessage) -> bool {
    owner(filter).is_some() && filter.header.handle.minor & ADDED_QDISC != 0
}

impl Drop for Clsact {
    fn drop(&mut self) {
        let mut backoff = RtnlBackoff::new();
        for link in self.links.keys().copied().collect::<Vec<_>>() {
            backoff.step(|| self.detach(link));
        }
    }
}

//! Calls, sockets and processes.

use tracer_model::record::{Call, CpuThrottling, Listener, Process, Redirect, Sockets};

use super::Anonymizer;

impl Anonymizer {
    pub(super) fn call(&self, call: Call) -> Call {
        let Call { time, namespace, socket, tuple, process, state, hook } = call;
        let process = process.map(|process| self.process(process));
        let hook = hook.map(|hook| Box::new(self.socket_hook(*hook)));
        Call { time, namespace, socket, tuple: self.tuple(tuple), process, state, hook }
    }

    fn process(&self, Process { pid, name, container }: Process) -> Process {
        Process { pid, name: self.scramble(&name), container: container.map(|it| self.name(&it)) }
    }

    pub(super) fn throttling(&self, it: CpuThrottling) -> CpuThrottling {
        let CpuThrottling { namespace, process, throttled_periods, periods, span, until } = it;
        CpuThrottling {
            namespace,
            process: self.process(process),
            throttled_periods,
            periods,
            span,
            until,
        }
    }

    pub(super) fn sockets(&self, sockets: Sockets) -> Sockets {
        let Sockets { namespace, listeners, is_partial, accept_overflows, syn_overflows } = sockets;
        let listeners = listeners.into_iter().map(|it| self.listener(it)).collect();
        Sockets { namespace, listeners, is_partial, accept_overflows, syn_overflows }
    }

    pub(super) fn listener(&self, listener: Listener) -> Listener {
        Listener {
            at: self.endpoint(listener.at),
            ipv6_only: listener.ipv6_only,
            is_on_one_link: listener.is_on_one_link,
            process: listener.process.map(|process| self.process(process)),
            queued: listener.queued,
            limit: listener.limit,
            half_open: listener.half_open,
            unread: listener.unread,
            stalled_ports: listener.stalled_ports,
        }
    }

    pub(super) fn redirect(&self, redirect: Redirect) -> Redirect {
        let Redirect { side, called, to, rule, is_certain } = redirect;
        let (called, to, rule) = (self.endpoint(called), self.socket(to), self.explanation(&rule));
        Redirect { side, called, to, rule, is_certain }
    }
}

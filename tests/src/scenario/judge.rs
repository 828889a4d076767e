//! Traces a scenario, and holds the output against what the table expects.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Expected, Scenario};
use crate::kernel::{has_kprobes, has_module_btf};
use crate::lab::Lab;
use crate::trace::Trace;
use crate::tracer::Tracer;

/// At exit viptrace judges the flows that have waited a second, so a trace outlasts that.
const RIPENING: Duration = Duration::from_millis(1300);

/// The probes that read a module's own structures.
const NEED_MODULE_BTF: [&str; 3] =
    ["__nft_trace_packet", "nf_l4proto_log_invalid", "nf_ct_l4proto_log_invalid"];

const TRACEPOINTS: [&str; 5] =
    ["sys_exit", "inet_sock_set_state", "fib_table_lookup", "fib6_table_lookup", "net_dev_queue"];

impl Scenario {
    /// Traces `traffic`, with `extra` after the scenario's own arguments.
    pub fn trace(
        &self,
        lab: &Lab,
        extra: &str,
        traffic: fn(&Self, &Lab) -> Result<()>,
    ) -> Result<Trace> {
        let mut tracer = Tracer::start(lab, &format!("{} {extra}", self.target))?;
        traffic(self, lab)?;
        tracer.read_until(RIPENING, |_| false);
        tracer.stop()
    }

    /// Checks the findings for [`Self::provoke`], live or replayed.
    pub fn judge(&self, trace: &Trace) -> Result<()> {
        let (code, mut right) = match self.expected {
            Expected::Nothing => return self.judge_healthy(trace),
            Expected::Alarm(code) => (code, trace.alarms()),
            Expected::Remark(code) => (code, trace.findings()),
        };
        right.retain(|finding| finding["code"] == code);
        trace.check(!right.is_empty(), format_args!("wanted {code}"))?;
        let repeated = right.len() > 1 && self.expected == Expected::Alarm(code);
        trace.check(!repeated, format_args!("one cause gave {code} {} times", right.len()))?;

        for finding in trace.matching(&json!({"type": "finding"})) {
            // Silence has to be warned of before its cause can show. Such a warning names no cause, and
            // the right finding has to take its place.
            let names_no_cause =
                finding["code"] == "no-reply" || finding["code"] == "tunnel-no-reply";
            let was_refined = names_no_cause
                && finding["severity"] == "warning"
                && finding["id"] == right[0]["id"];
            let came_first = finding["id"] == right[0]["id"]
                && self.first_codes.iter().any(|it| finding["code"] == *it);
            let is_just = came_first
                || finding["code"] == code
                || finding["severity"] == "info"
                || was_refined;
            trace.check(is_just, format_args!("also blames {}", finding["code"]))?;
        }

        let advised = right[0]["fix"].as_str().is_some_and(|fix| !fix.is_empty());
        trace.check(advised || self.expected == Expected::Remark(code), "it offers no fix")?;
        let advice = self.family.expand(self.advice);
        let advises =
            |it: &&Value| format!("{} {}", it["fix"], it["remedy"]["commands"]).contains(&advice);
        trace.check(right.iter().any(advises), format_args!("it does not advise `{advice}`"))?;
        let flow = &right[0]["flows"][0];
        trace.check(flow.is_number(), "the finding names no flow")?;
        trace.has(json!({"type": "event", "flow": flow}))?;
        self.judge_evidence(trace, &right)
    }

    /// Pastes the trace's remedy into a shell on the node, and checks that the traffic then works. Gives whether it had one.
    pub fn try_remedy(&self, lab: &Lab, trace: &Trace) -> Result<bool> {
        let alarms = trace.alarms();
        let Some(remedy) = alarms.iter().map(|it| &it["remedy"]).find(|it| !it.is_null()) else {
            return Ok(false);
        };
        // A fault that the traffic itself sets off is not to come a second time.
        lab.interruption.set(None);
        let pasted = lab.paste(remedy);
        trace.check(pasted.is_ok(), format_args!("{pasted:?}"))?;
        let after = self.confirm(lab);
        trace.check(after.is_ok(), format_args!("after the remedy, {after:?}"))?;
        Ok(true)
    }

    /// Checks the findings for [`Self::confirm`].
    pub fn judge_healthy(&self, trace: &Trace) -> Result<()> {
        trace.has(json!({"type": "event"}))?;
        if let Expected::Remark(code) = self.expected {
            trace.lacks(json!({"type": "finding", "code": code}))?;
        }
        trace.has_no_alarm()
    }

    /// Checks that each probe that the kernel allows was attached and gave events.
    pub fn judge_probes(&self, trace: &Trace) -> Result<()> {
        for probe in self.fires.iter().filter(|probe| has_kprobes() || TRACEPOINTS.contains(probe))
        {
            if NEED_MODULE_BTF.contains(probe) && !has_module_btf() {
                trace.has(json!({"type": "ready", "probes": {"missing": [{"probe": probe}]}}))?;
            } else {
                trace.has_fired(probe)?;
            }
        }
        Ok(())
    }

    fn judge_evidence(&self, trace: &Trace, findings: &[&Value]) -> Result<()> {
        let said = findings.iter().map(|each| {
            format!("{} {} {}", each["message"], each["evidence"], each["culprit"]["text"])
        });
        let said = said.collect::<String>().to_lowercase();
        let full = has_kprobes() && has_module_btf();
        let extra = if full { self.kprobe_evidence } else { &[] };
        self.evidence.iter().chain(extra).try_for_each(|wanted| {
            let alternatives = self.family.expand(wanted).to_lowercase();
            let holds = alternatives.split('|').any(|alternative| said.contains(alternative));
            trace.check(holds, format_args!("the finding does not mention `{wanted}`"))
        })
    }
}

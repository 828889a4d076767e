# Prometheus' alert rules for `viptrace watch --metrics`. Under the Prometheus operator, this is the
# spec of a PrometheusRule.
groups:
  - name: viptrace
    rules:
      - alert: ViptraceConnectionsFail
        expr: viptrace_findings_open{severity="error"} > 0
        # One failure among answered calls is resolved sooner than this. A steady rate of them stays open.
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "Calls to {{ $labels.service }} fail on {{ $labels.instance }}: {{ $labels.code }}"
          description: "`kubectl describe` on the service gives the cause and the fix, and `kubectl viptrace findings` the capture."
      - alert: ViptraceMissesEvents
        expr: increase(viptrace_lost_total{cause="ring-buffer"}[10m]) > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "viptrace cannot keep up on {{ $labels.instance }}"
          description: "It may miss faults. See whether it is at its CPU limit."
      - alert: ViptraceCannotSaveCaptures
        expr: increase(viptrace_captures_failed_total[30m]) > 0
        labels:
          severity: info
        annotations:
          summary: "viptrace cannot save captures on {{ $labels.instance }}"
          description: "If the disk is full, its log says so. Otherwise there were more findings than it had room or time for."
      - alert: ViptraceDown
        expr: up{job=~".*viptrace.*"} == 0
        for: 10m
        labels:
          severity: info
        annotations:
          summary: "No viptrace watches {{ $labels.instance }}"
          description: "See the log of its pod or its unit."

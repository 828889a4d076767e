# Prometheus' alert rules for `viptrace watch --metrics`. Under the Prometheus operator, this is the
# spec of a PrometheusRule.
groups:
  - name: viptrace
    rules:
      - alert: ViptraceConnectionsFail
        # More than one request in 200 fails, and it is not just a few of them.
        expr: |
          sum without (backend) (rate(viptrace_requests_failed_total{service!="other"}[5m]))
            / sum without (backend) (rate(viptrace_requests_total[5m])) > 0.005
          and sum without (backend) (increase(viptrace_requests_failed_total[5m])) >= 5
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.service }} fail on {{ $labels.instance }}"
          description: "`kubectl describe` on the service gives the cause and the fix, and `kubectl viptrace findings` the capture."
      - alert: ViptraceErrorStaysOpen
        # It is for what has no rate: calls that fail before they have a packet, datagrams, and the node's own state.
        expr: |
          viptrace_findings_open{severity="error"} > 0
          unless on (instance, service) increase(viptrace_requests_failed_total[5m]) > 0
        # One failure among answered calls is resolved sooner than this.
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

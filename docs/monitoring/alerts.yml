# Prometheus alert rules for the thinkclock proxy. alerts-test.yml tests them with promtool.
groups:
  - name: thinkclock
    rules:
      - alert: ThinkclockPromiseBroken
        expr: max by (model, cause) (thinkclock_promise_broken) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.model }} is on time less often than was promised ({{ $labels.cause }})."

      - alert: ThinkclockUpstreamErrors
        expr: |
          sum by (model) (rate(thinkclock_arm_requests_total{outcome="error"}[5m]))
            / sum by (model) (rate(thinkclock_arm_requests_total[5m])) > 0.05
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Over 5% of the requests to {{ $labels.model }} fail upstream."

      - alert: ThinkclockPolicyStale
        expr: max by (model, cause) (thinkclock_policy_stale) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The policy of {{ $labels.model }} is stale ({{ $labels.cause }}); measure and plan again."

      - alert: ThinkclockCostsMoreThanControl
        expr: |
          sum by (model) (rate(thinkclock_dollars_total{arm="governed"}[1h]))
            / sum by (model) (rate(thinkclock_arm_requests_total{arm="governed"}[1h]))
          > 1.1 * sum by (model) (rate(thinkclock_dollars_total{arm="control"}[1h]))
            / sum by (model) (rate(thinkclock_arm_requests_total{arm="control"}[1h]))
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "A governed request to {{ $labels.model }} costs a tenth more than the control's."

      - alert: ThinkclockShortOfCpu
        expr: thinkclock_lag_seconds > 0.1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The proxy is short of CPU, and cuts thinking short."

      - alert: ThinkclockLogLosingLines
        expr: increase(thinkclock_log_lines_lost_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The request log is losing lines, so its report will be incomplete."

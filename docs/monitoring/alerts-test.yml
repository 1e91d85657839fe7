# Run with: promtool test rules alerts-test.yml
# In each test, the model "bad" or the instance "bad" is amiss, and "good" is not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'thinkclock_promise_broken{model="bad", cause="queue"}', values: "1x10"}
      - {series: 'thinkclock_promise_broken{model="good", cause="queue"}', values: "0x7 1 1 0"}
      - {series: 'thinkclock_policy_stale{model="bad", cause="identity"}', values: "1x10"}
      - {series: 'thinkclock_policy_stale{model="good", cause="identity"}', values: "0x10"}
      - {series: 'thinkclock_lag_seconds{instance="bad"}', values: "0.3x10"}
      - {series: 'thinkclock_lag_seconds{instance="good"}', values: "0.01x10"}
      - {series: 'thinkclock_log_lines_lost_total{instance="bad"}', values: "0+1x10"}
      - {series: 'thinkclock_log_lines_lost_total{instance="good"}', values: "7x10"}
      - {series: 'thinkclock_arm_requests_total{model="bad", outcome="error"}', values: "0+10x10"}
      - {series: 'thinkclock_arm_requests_total{model="bad", outcome="on_time"}', values: "0+90x10"}
      - {series: 'thinkclock_arm_requests_total{model="good", outcome="error"}', values: "0+1x10"}
      - {series: 'thinkclock_arm_requests_total{model="good", outcome="on_time"}', values: "0+99x10"}
    alert_rule_test:
      - alertname: ThinkclockPromiseBroken
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, model: bad, cause: queue}
            exp_annotations: {summary: "bad is on time less often than was promised (queue)."}
      - alertname: ThinkclockUpstreamErrors
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, model: bad}
            exp_annotations: {summary: "Over 5% of the requests to bad fail upstream."}
      - alertname: ThinkclockPolicyStale
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad, cause: identity}
            exp_annotations: {summary: "The policy of bad is stale (identity); measure and plan again."}
      - alertname: ThinkclockShortOfCpu
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "The proxy is short of CPU, and cuts thinking short."}
      - alertname: ThinkclockLogLosingLines
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "The request log is losing lines, so its report will be incomplete."}

  - interval: 1m
    input_series:
      - {series: 'thinkclock_arm_requests_total{model="bad", arm="governed"}', values: "0+10x90"}
      - {series: 'thinkclock_arm_requests_total{model="bad", arm="control"}', values: "0+90x90"}
      - {series: 'thinkclock_dollars_total{model="bad", arm="governed"}', values: "0+15x90"}
      - {series: 'thinkclock_dollars_total{model="bad", arm="control"}', values: "0+90x90"}
      - {series: 'thinkclock_arm_requests_total{model="good", arm="governed"}', values: "0+90x90"}
      - {series: 'thinkclock_arm_requests_total{model="good", arm="control"}', values: "0+10x90"}
      - {series: 'thinkclock_dollars_total{model="good", arm="governed"}', values: "0+60x90"}
      - {series: 'thinkclock_dollars_total{model="good", arm="control"}', values: "0+10x90"}
    alert_rule_test:
      - alertname: ThinkclockCostsMoreThanControl
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: "A governed request to bad costs a tenth more than the control's."}

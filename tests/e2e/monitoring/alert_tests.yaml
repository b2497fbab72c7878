# For promtool test rules. Each alert is quiet first, and then fires.
rule_files: [../../../examples/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="gpuslice-placer", instance="a"}', values: 1x10 0x10}
      - {series: 'up{job="gpuslice-placer", instance="b"}', values: 0x20}
    alert_rule_test:
      - {alertname: GpuslicePlacerDown, eval_time: 10m}
      - alertname: GpuslicePlacerDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No placer answers. Work runs on, and nothing new starts."}
  - interval: 1m
    input_series:
      - {series: 'gpuslice_broker_connected{instance="gpu1"}', values: 1x5 0x5}
    alert_rule_test:
      - {alertname: GpusliceBrokerUnreachable, eval_time: 7m}
      - alertname: GpusliceBrokerUnreachable
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: gpu1, severity: critical}
            exp_annotations: {summary: "gpu1 reaches no broker. Run `gpuslice doctor` there."}
  - interval: 1m
    input_series:
      - {series: 'gpuslice_failed_commits_total', values: 0x5 1x5}
    alert_rule_test:
      - {alertname: GpusliceCommitsFail, eval_time: 5m}
      - alertname: GpusliceCommitsFail
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The placer cannot store changes. Check its disk or database."}
  - interval: 1m
    input_series:
      - {series: 'gpuslice_hosts{state="down"}', values: 0 2x10}
    alert_rule_test:
      - {alertname: GpusliceHostsDown, eval_time: 4m}
      - alertname: GpusliceHostsDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {state: down, severity: warning}
            exp_annotations: {summary: "Hosts that are down: 2. See `gpuslice top --filter down`."}
  - interval: 1m
    input_series:
      - {series: 'gpuslice_gpus{state="unhealthy", model="H100"}', values: 0 2x15}
    alert_rule_test:
      - {alertname: GpusliceGpusUnhealthy, eval_time: 0m}
      - alertname: GpusliceGpusUnhealthy
        eval_time: 13m
        exp_alerts:
          - exp_labels: {state: unhealthy, model: H100, severity: warning}
            exp_annotations: {summary: "Out of service in the last 15 minutes: 2 of H100. See `gpuslice top --filter unhealthy`, and the agents' logs."}
  - interval: 1m
    input_series:
      - {series: 'gpuslice_service_replicas{service="chat", kind="ready"}', values: 3x20 2x20}
      - {series: 'gpuslice_service_replicas{service="chat", kind="wanted"}', values: 3x41}
    alert_rule_test:
      - {alertname: GpusliceServiceShort, eval_time: 30m}
      - alertname: GpusliceServiceShort
        eval_time: 40m
        exp_alerts:
          - exp_labels: {service: chat, severity: warning}
            exp_annotations: {summary: "Service chat has too few replicas ready."}
  - interval: 1m
    input_series:
      - {series: 'gpuslice_longest_wait_seconds{queue="vision"}', values: 21300+60x10}
    alert_rule_test:
      - {alertname: GpusliceLongWait, eval_time: 4m}
      - alertname: GpusliceLongWait
        eval_time: 8m
        exp_alerts:
          - exp_labels: {queue: vision, severity: info}
            exp_annotations: {summary: "A request of queue vision has waited over 6 hours. See `gpuslice top waiting`."}
  - interval: 1m
    input_series:
      - {series: 'gpuslice_fragmentation_ratio', values: 1x80}
      - {series: 'gpuslice_gpu_memory_bytes{kind="free"}', values: 10x40 30x40}
      - {series: 'gpuslice_gpu_memory_bytes{kind="usable"}', values: 100x80}
      - {series: 'gpuslice_grants{state="pending"}', values: 1x80}
    alert_rule_test:
      - {alertname: GpusliceFragmented, eval_time: 40m}
      - alertname: GpusliceFragmented
        eval_time: 75m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: "Requests wait while much memory is free in pieces. See `gpuslice defrag`."}
  - interval: 1m
    input_series:
      - {series: 'gpuslice_preemptions_total{queue="vision"}', values: 0+1x60}
    alert_rule_test:
      - {alertname: GpusliceManyPreemptions, eval_time: 20m}
      - alertname: GpusliceManyPreemptions
        eval_time: 50m
        exp_alerts:
          - exp_labels: {queue: vision, severity: info}
            exp_annotations: {summary: "Queue vision loses work to preemption. A min_runtime may help."}
  - interval: 1m
    input_series:
      - {series: 'gpuslice_overruns_total', values: 0+1x20}
    alert_rule_test:
      - {alertname: GpusliceManyOverruns, eval_time: 5m}
      - alertname: GpusliceManyOverruns
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: "Slots keep passing their memory. The placer's log names them."}
  - interval: 1m
    input_series:
      - {series: 'gpuslice_commit_seconds_bucket{le="0.5"}', values: 0+10x20 200x20}
      - {series: 'gpuslice_commit_seconds_bucket{le="1.0"}', values: 0+10x41}
      - {series: 'gpuslice_commit_seconds_bucket{le="+Inf"}', values: 0+10x41}
    alert_rule_test:
      - {alertname: GpusliceSlowCommits, eval_time: 20m}
      - alertname: GpusliceSlowCommits
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Commits take over half a second, and every grant waits for them."}
  - interval: 1m
    input_series:
      - {series: 'gpuslice_broker_connected{instance="a"}', values: 1x10}
      - {series: 'gpuslice_warning{instance="a", code="broker_silent"}', values: 0x5 1x5}
      - {series: 'gpuslice_warning{instance="a", code="database_unwritable"}', values: 0x5 1x5}
    alert_rule_test:
      - {alertname: GpusliceBrokerHangs, eval_time: 5m}
      - {alertname: GpusliceDatabaseUnwritable, eval_time: 5m}
      - alertname: GpusliceBrokerHangs
        eval_time: 8m
        exp_alerts:
          - exp_labels: {instance: a, code: broker_silent, severity: critical}
            exp_annotations: {summary: "The broker of a does not answer. Nothing new starts."}
      - alertname: GpusliceDatabaseUnwritable
        eval_time: 8m
        exp_alerts:
          - exp_labels: {instance: a, code: database_unwritable, severity: critical}
            exp_annotations: {summary: "The placer's database refuses writes. `gpuslice status` gives the cause."}

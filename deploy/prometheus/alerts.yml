# critical: clients are failing now. warning: look at it today.
groups:
  - name: nimble-up
    rules:
      - alert: NimbleBalancerDown
        expr: absent(up{job="paddler"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Paddler does not answer, so no job reaches a worker.
          action: Read its log and restart it; workers rejoin by themselves. If it cannot parse its state file, delete the file and apply the state again.

      - alert: NimbleGatewayDown
        expr: absent(up{job="nimble-gateway"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No gateway answers.
          action: Read its log. A missing key or a misspelt setting stops it at the start.

      - alert: NimbleNoSlots
        expr: paddler_slots_total == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker offers a slot.
          action: Run `nimble-worker fleet status`, which shows each worker's download or issue. After a change of model, apply the previous state.

      - alert: NimbleWorkerDown
        expr: up{job="nimble-worker"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} does not answer.
          action: Restart it. Paddler goes on sending jobs to a frozen worker until its connection ends.

      - alert: NimbleWorkerRestarting
        expr: changes(process_start_time_seconds{job="nimble-worker"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} keeps restarting.
          action: Read the end of its previous log, and run `nimble-worker doctor` there. If the log just stops, look for an out-of-memory kill.

      - alert: NimbleWorkerUnsound
        # The counters catch a fault from which the worker recovered between two scrapes.
        expr: |
          sum by (instance) (increase(nimble_hung_runs_total[15m])) > 0
          or sum by (instance) (increase(nimble_canary_runs_total{outcome="failed"}[15m])) > 0
          or min by (instance) (min_over_time(nimble_healthy[15m])) == 0
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} hung, or failed its known-answer job.
          action: It withdrew its own slots. Check the device (`nvidia-smi -q`, Xid lines in `dmesg`), and take the machine out if it happens again.

      - alert: NimbleWorkerNotReady
        expr: nimble_ready == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} has offered no slots for half an hour.
          action: Its /ready gives the reason. If that is a slow download, run `nimble-worker pull` ahead of time.

      - alert: NimbleWorkerReconnecting
        expr: increase(nimble_reconnects_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} keeps losing the balancer, and its open jobs each time.
          action: If all workers do, the balancer is restarting. Otherwise check the network, and any proxy's limit on a connection's life.

      - alert: NimbleModelLoadFailed
        expr: increase(nimble_model_loads_total{outcome="failed"}[15m]) > 0 or (nimble_model_loads_total{outcome="failed"} > 0 and on (instance) nimble_ready == 0)
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} could not load a model.
          action: Run `nimble-worker fleet status` for the cause, then mend the desired state or apply the previous one.

  - name: nimble-jobs
    rules:
      - alert: NimbleJobsFailing
        expr: nimble:job_failures:ratio5m > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of jobs fail, after the gateway's retries."
          action: See the dashboard's outcomes. For overloaded or deadline_exceeded, add workers; for the others, find the worker that fails.

      - alert: NimbleJobsQuarantined
        expr: sum(increase(nimble_jobs_total{job="nimble-gateway", outcome="job_quarantined"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Workers died or hung with the same job, which is now refused.
          action: Read those workers' last log lines, and get the job from the client that received job_quarantined.

      - alert: NimbleJobsSlow
        expr: nimble:job_duration_seconds:p95_5m > 2.5 # set it to your own objective
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One job in twenty takes over {{ $value | humanizeDuration }}.
          action: If jobs queue at the balancer, add workers. If the run time grew, look for longer texts or one slow worker.

      - alert: NimbleFleetSaturated
        expr: nimble:device_busy:ratio5m > 0.85
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The devices are {{ $value | humanizePercentage }} busy.
          action: Add workers. With KEDA, look for pods that wait for a GPU, or raise maxReplicaCount.

  - name: nimble-answers
    rules:
      - alert: NimbleMixedFingerprints
        expr: count(count by (fingerprint) (nimble_model_info)) > 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: The workers have {{ $value }} fingerprints, so a job's answer depends on which one gets it.
          action: Run `nimble-worker fleet verify` to see what differs, and finish or undo the rollout. On mixed hardware, silence this.

      - alert: NimbleAnswersDrifted
        expr: nimble:answer_drift:ratio > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The answers to {{ $labels.question_set }}/{{ $labels.question }} have moved by {{ $value | humanizePercentage }} against the last day.
          action: If the fingerprint changed at the same time, roll back. If not, the texts changed, so read a sample of them.

      - alert: NimbleConfidenceDropped
        expr: nimble:confidence:mean1d - nimble:confidence:mean1h > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The model is less sure of its {{ $labels.type }} answers than over the last day.
          action: Look for a new model, a reworded question, or texts of a new kind or language.

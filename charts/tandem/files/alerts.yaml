# A Prometheus rule file. docs/guides/monitoring.md says what to do about each alert.
# Only the leading operator exports a service's conditions; `max by` keeps an alert alive when the lead moves.
groups:
  - name: tandem-services
    rules:
      # A first start is no outage, and nor is a service that was scaled to zero, which is Ready.
      - alert: TandemServiceDown
        expr: |
          max by (namespace, service) (tandem_service_condition{type="Available", status="False"})
          and on (namespace, service) max_over_time(tandem_service_condition{type="Available", status="True"}[1d])
          unless on (namespace, service) tandem_service_condition{type="Ready", status="True"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }} has stopped answering"
      - alert: TandemServiceStalled
        expr: max by (namespace, service) (tandem_service_condition{type="Stalled", status="True"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }} needs a person"
      - alert: TandemServiceNotReady
        expr: max by (namespace, service) (tandem_service_condition{type="Reconciling", status="True"})
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }} has not settled for an hour"
      - alert: TandemKVTransferBroken
        expr: max by (namespace, service) (tandem_service_condition{type="KVTransfer", status="False"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }} cannot move KV to or from some engine"
      - alert: TandemHandoffsFailing
        expr: |
          sum by (namespace, service) (rate(tandem_sidecar_handoffs_total{outcome=~"prefill_failed|no_parameters|expired|pull_failed"}[5m]))
          / sum by (namespace, service) (rate(tandem_sidecar_handoffs_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }}: over 10% of hand-offs fail"
      - alert: TandemRequestsFailing
        expr: |
          sum by (namespace, service) (rate(tandem_router_requests_total{status=~"5.."}[5m]))
          / sum by (namespace, service) (rate(tandem_router_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }}: over 5% of requests fail"
      # A cause has no series until its first stream, and increase() would miss that step.
      - alert: TandemStreamsBroken
        expr: |
          sum by (namespace, service) (
            increase(tandem_router_streams_not_resumed_total[30m]) > 0
            or (tandem_router_streams_not_resumed_total > 0 unless last_over_time(tandem_router_streams_not_resumed_total[1h] offset 30m))
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }}: streams lost their engine and were not resumed"
      - alert: TandemServiceOverloaded
        expr: |
          sum by (namespace, service) (rate(tandem_router_requests_total{status="429"}[5m]))
          / sum by (namespace, service) (rate(tandem_router_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }}: over 5% of requests find the queues full, or a tenant's limit reached"
      # An endpoint lists a key's models by trying it on each service, so those refusals are usual.
      - alert: TandemKeysRefused
        expr: |
          sum by (namespace, service) (
            rate(tandem_router_requests_total{status="401", route!="models"}[5m])
            or rate(tandem_endpoint_requests_total{status="401"}[5m])
          ) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }}: many requests have no valid API key"
      # Longer than the default restartAfter, so the restart is off or has not helped.
      - alert: TandemEngineStalled
        expr: max by (namespace, service, pod) (tandem_sidecar_engine_stalled) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} makes no progress"
      - alert: TandemEngineRestarted
        expr: sum by (namespace, service, pod) (increase(tandem_sidecar_engine_restarts_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} had its engine restarted"
  - name: tandem-operator
    rules:
      - alert: TandemOperatorDown
        expr: max by (job) (tandem_operator_leader) == 0 or absent(tandem_operator_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No operator leads. Services answer, but nothing is rolled out, scaled or woken
      - alert: TandemOperatorFailing
        expr: max by (job) (tandem_operator_failing_services + tandem_operator_failing_watches) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator keeps failing to reconcile a service or to watch a resource

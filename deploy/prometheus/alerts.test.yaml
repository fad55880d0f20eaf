# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: the first three foreign credentials
    interval: 1m
    input_series:
      - {series: 'cellgate_signs_total{instance="g", sign="foreign_credential"}', values: 0 0 0 3x20}
      - {series: 'cellgate_signs_total{instance="g", sign="large_upload"}', values: 0 0 0 1x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: CellgateSignOfAttack}
      - eval_time: 3m
        alertname: CellgateSignOfAttack
        exp_alerts:
          - exp_labels: {instance: g, sign: foreign_credential, severity: critical}
            exp_annotations: {summary: "A cell of g showed foreign_credential. The console says which."}
  - name: a large upload, and a restart is no sign
    interval: 1m
    input_series:
      - {series: 'cellgate_signs_total{instance="g", sign="large_upload"}', values: 4 4 0 0 1x9}
    alert_rule_test:
      - {eval_time: 3m, alertname: CellgateLesserSign}
      - eval_time: 4m
        alertname: CellgateLesserSign
        exp_alerts:
          - exp_labels: {instance: g, sign: large_upload, severity: warning}
            exp_annotations: {summary: "A cell of g showed large_upload. The console says which."}
  - name: a gateway that stays away
    interval: 1m
    input_series:
      - {series: 'up{instance="g", job="cellgate"}', values: 1 0 1 0x9}
    alert_rule_test:
      - {eval_time: 2m, alertname: CellgateDown}
      - eval_time: 6m
        alertname: CellgateDown
        exp_alerts:
          - exp_labels: {instance: g, job: cellgate, severity: critical}
            exp_annotations: {summary: "g does not answer, and its cells have no way out while it is stopped."}
  - name: a cell that stays closed
    interval: 1m
    input_series:
      - {series: 'cellgate_cells{instance="g", state="closed"}', values: 0 1x9}
    alert_rule_test:
      - {eval_time: 4m, alertname: CellgateCellsClosed}
      - eval_time: 7m
        alertname: CellgateCellsClosed
        exp_alerts:
          - exp_labels: {instance: g, state: closed, severity: warning}
            exp_annotations: {summary: "Cells of g are closed by a fault. `cellgate status` says why."}
  - name: a question that nobody answers
    interval: 1m
    input_series:
      - {series: 'cellgate_pending_questions{instance="g"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: CellgateQuestionsWaiting}
      - eval_time: 11m
        alertname: CellgateQuestionsWaiting
        exp_alerts:
          - exp_labels: {instance: g, severity: warning}
            exp_annotations: {summary: "Questions on g have had no answer for 10 minutes."}
  - name: an origin that has gone
    interval: 1m
    input_series:
      - {series: 'cellgate_decisions_total{instance="g", decision="allow"}', values: 0+100x50}
      - {series: 'cellgate_decisions_total{instance="g", decision="error", reason="upstream_unreachable"}', values: 0+1x20 100+80x29}
    alert_rule_test:
      - {eval_time: 20m, alertname: CellgateTrafficFailing}
      - eval_time: 40m
        alertname: CellgateTrafficFailing
        exp_alerts:
          - exp_labels: {instance: g, severity: warning}
            exp_annotations: {summary: "Over a fifth of the traffic that g allows then fails."}
  - name: a webhook that is down
    interval: 1m
    input_series:
      - {series: 'cellgate_waiting_alerts{instance="g"}', values: 2x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: CellgateWebhookBehind}
      - eval_time: 11m
        alertname: CellgateWebhookBehind
        exp_alerts:
          - exp_labels: {instance: g, severity: warning}
            exp_annotations: {summary: "The webhook of g has been behind for 10 minutes."}

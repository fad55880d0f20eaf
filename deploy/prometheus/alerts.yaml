# Prometheus alert rules for `cellgate serve --metrics`. They expect a scrape job that is named cellgate.
groups:
  - name: cellgate
    rules:
      - alert: CellgateSignOfAttack
        expr: increase(cellgate_signs_total{sign=~"foreign_credential|scrubbed_echo|host_mismatch|odd_names|odd_lookups|program_tainted"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A cell of {{ $labels.instance }} showed {{ $labels.sign }}. The console says which."
      # Ordinary mistakes can cause these too.
      - alert: CellgateLesserSign
        expr: increase(cellgate_signs_total{sign!~"foreign_credential|scrubbed_echo|host_mismatch|odd_names|odd_lookups|program_tainted"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A cell of {{ $labels.instance }} showed {{ $labels.sign }}. The console says which."
      - alert: CellgateDown
        expr: up{job="cellgate"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, and its cells have no way out while it is stopped."
      - alert: CellgateCellsClosed
        expr: cellgate_cells{state="closed"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Cells of {{ $labels.instance }} are closed by a fault. `cellgate status` says why."
      - alert: CellgateQuestionsWaiting
        expr: cellgate_pending_questions > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Questions on {{ $labels.instance }} have had no answer for 10 minutes."
      - alert: CellgateTrafficFailing
        expr: |
          sum without (decision, reason) (rate(cellgate_decisions_total{decision="error"}[5m]))
            > 0.2 * sum without (decision, reason) (rate(cellgate_decisions_total{decision="allow"}[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a fifth of the traffic that {{ $labels.instance }} allows then fails."
      - alert: CellgateWebhookBehind
        expr: cellgate_waiting_alerts > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The webhook of {{ $labels.instance }} has been behind for 10 minutes."

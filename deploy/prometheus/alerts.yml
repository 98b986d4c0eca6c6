groups:
  - name: warmslot-service
    rules:
      - alert: WarmslotGatewayDown
        expr: up{job="warmslot"} == 0 or absent(up{job="warmslot"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway {{ $labels.instance }} cannot be scraped"
          description: It is down, or the key that Prometheus sends is not an admin key.

      - alert: WarmslotRequestsFailing
        expr: |
          sum by (model) (rate(warmslot_requests_total{status=~"5.."}[5m]))
            / sum by (model) (rate(warmslot_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} fail"
          description: A 503 means a full queue, or no backend. The request log has each status.

      - alert: WarmslotBackendDown
        expr: min by (backend) (warmslot_backend_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The backend {{ $labels.backend }} is down"
          description: Its requests go to the others. The gateway's /dashboard gives the reason.

      - alert: WarmslotWorkerRestarting
        expr: increase(warmslot_worker_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} of {{ $labels.instance }} keeps restarting"
          description: If it runs out of memory, lower --kv-tokens or --cache-ram.

      - alert: WarmslotRedisDown
        expr: warmslot_redis_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The gateway {{ $labels.instance }} cannot reach Redis"
          description: It still serves, but knows only its own prefixes and applies limits alone.

      - alert: WarmslotQueueSlow
        expr: |
          histogram_quantile(0.95,
            sum by (model, le) (rate(warmslot_queue_wait_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} wait {{ $value | humanizeDuration }}"
          description: Add a backend, or limit the busiest key.

  # Each of these needs real traffic behind it, so that a few cold prompts wake nobody.
  - name: warmslot-cache
    rules:
      - alert: WarmslotHitRateFell
        expr: |
          sum by (model) (rate(warmslot_cached_tokens_total[30m]))
            / sum by (model) (rate(warmslot_prompt_tokens_total[30m]))
          < 0.5 * sum by (model) (rate(warmslot_cached_tokens_total[1d]))
            / sum by (model) (rate(warmslot_prompt_tokens_total[1d]))
          and sum by (model) (increase(warmslot_prompt_tokens_total[30m])) > 100000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The hit rate of {{ $labels.model }} fell to {{ $value | humanizePercentage }}"
          description: That is under half of the last day's. Look at the computed tokens by cause.

      - alert: WarmslotCacheTooSmall
        expr: |
          sum by (model) (increase(warmslot_lost_seconds_total{cause="evicted"}[1h])) > 300
        labels: {severity: warning}
        annotations:
          summary: "Evictions cost {{ $labels.model }} {{ $value | humanizeDuration }} in an hour"
          description: Raise --cache-ram or --cache-disk.

      - alert: WarmslotClientBreaksCache
        expr: |
          sum by (key, reason) (increase(warmslot_lost_seconds_total{cause="diverged"}[1h])) > 300
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.key }} lost {{ $value | humanizeDuration }} to {{ $labels.reason }}"
          description: It changes text that was cached. The request log says which message.

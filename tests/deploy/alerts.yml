# Unit tests for `promtool test rules`. Each lists every alert that fires, so none fires unasked.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: a healthy gateway with a few errors, evictions and one restart raises nothing
    interval: 1m
    input_series:
      - &up {series: 'up{job="warmslot"}', values: 1x180}
      - {series: 'warmslot_backend_up{backend="a"}', values: 1x100 0 1x78}
      - {series: warmslot_redis_up, values: 1x180}
      - {series: 'warmslot_worker_restarts_total{backend="a"}', values: 0+0x100 1x79}
      - {series: 'warmslot_requests_total{model="m",status="200"}', values: 0+100x180}
      - {series: 'warmslot_requests_total{model="m",status="429"}', values: 0+50x180}
      - {series: 'warmslot_requests_total{model="m",status="503"}', values: 0+1x180}
      - {series: 'warmslot_queue_wait_seconds_bucket{model="m",le="1"}', values: 0+99x180}
      - {series: 'warmslot_queue_wait_seconds_bucket{model="m",le="+Inf"}', values: 0+100x180}
      - {series: 'warmslot_prompt_tokens_total{model="m"}', values: 0+10000x180}
      - {series: 'warmslot_cached_tokens_total{model="m"}', values: 0+3000x180}
      - {series: 'warmslot_lost_seconds_total{model="m",cause="evicted"}', values: 0+4x180}
      - {series: 'warmslot_lost_seconds_total{model="m",cause="diverged"}', values: 0+4x180}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[3h])', eval_time: 3h, exp_samples: []}

  - name: a gateway that stops answering is reported after two minutes
    interval: 1m
    input_series:
      - {series: 'up{job="warmslot",instance="a"}', values: 1 0+0x10}
      - {series: 'up{job="warmslot",instance="b"}', values: 1x11}
    promql_expr_test:
      - expr: &firing sum without (alertstate, severity, job) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: *firing
        eval_time: 3m
        exp_samples: [{labels: '{alertname="WarmslotGatewayDown",instance="a"}', value: 1}]

  - name: having no gateway to scrape is reported too
    interval: 1m
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: [{labels: '{alertname="WarmslotGatewayDown"}', value: 1}]

  - name: a backend that two gateways miss is reported once, and Redis for each
    interval: 1m
    input_series:
      - *up
      - {series: 'warmslot_backend_up{instance="a",backend="gpu"}', values: 0+0x10}
      - {series: 'warmslot_backend_up{instance="b",backend="gpu"}', values: 0+0x10}
      - {series: 'warmslot_redis_up{instance="a"}', values: 0+0x10}
      - {series: 'warmslot_redis_up{instance="b"}', values: 1x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="WarmslotBackendDown",backend="gpu"}', value: 1}
          - {labels: '{alertname="WarmslotRedisDown",instance="a"}', value: 1}

  - name: an overloaded model fails requests, queues them and loses its worker
    interval: 1m
    input_series:
      - *up
      - {series: 'warmslot_requests_total{model="m",status="200"}', values: 0+90x30}
      - {series: 'warmslot_requests_total{model="m",status="503"}', values: 0+10x30}
      - {series: 'warmslot_queue_wait_seconds_bucket{model="m",le="10"}', values: 0+80x30}
      - {series: 'warmslot_queue_wait_seconds_bucket{model="m",le="30"}', values: 0+100x30}
      - {series: 'warmslot_queue_wait_seconds_bucket{model="m",le="+Inf"}', values: 0+100x30}
      - {series: 'warmslot_worker_restarts_total{backend="a"}', values: 0+0x10 1x2 2x2 3x12}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="WarmslotRequestsFailing",model="m"}', value: 1}
          - {labels: '{alertname="WarmslotQueueSlow",model="m"}', value: 1}
          - {labels: '{alertname="WarmslotWorkerRestarting",backend="a"}', value: 1}

  - name: a hit rate that collapses is reported only where there is traffic
    interval: 1m
    input_series:
      - *up
      - {series: 'warmslot_prompt_tokens_total{model="busy"}', values: 0+10000x180}
      - {series: 'warmslot_cached_tokens_total{model="busy"}', values: 0+9000x120 1081000+1000x59}
      - {series: 'warmslot_prompt_tokens_total{model="quiet"}', values: 0+100x180}
      - {series: 'warmslot_cached_tokens_total{model="quiet"}', values: 0+90x120 10810+10x59}
    promql_expr_test:
      - expr: *firing
        eval_time: 3h
        exp_samples: [{labels: '{alertname="WarmslotHitRateFell",model="busy"}', value: 1}]

  - name: lost time is blamed on the cache's size or on the client
    interval: 1m
    input_series:
      - *up
      - {series: 'warmslot_lost_seconds_total{model="m",key="docs",cause="evicted"}', values: 0+6x60}
      - series: warmslot_lost_seconds_total{model="n",key="bot",cause="diverged",reason="edited"}
        values: 0+6x60
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="WarmslotCacheTooSmall",model="m"}', value: 1}
          - {labels: '{alertname="WarmslotClientBreaksCache",key="bot",reason="edited"}', value: 1}

apiVersion: 1
providers:
  - name: Warmslot
    type: file
    options:
      path: /etc/grafana/dashboards

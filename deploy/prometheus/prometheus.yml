global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # List every gateway, and not a balancer in front of them: each counts its own requests.
  - job_name: warmslot
    authorization:
      credentials_file: /run/secrets/admin_key
    static_configs:
      - targets: ["gateway:8080"]

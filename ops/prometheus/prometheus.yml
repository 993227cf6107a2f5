global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One job for each pool, with a name that starts with "tacl". List every scheduler, the standby too.
  - job_name: tacl
    # The file holds what `tacl token create prometheus` prints. A scheduler on loopback needs no token.
    authorization:
      credentials_file: /run/secrets/tacl_token
    static_configs:
      - targets: ["scheduler:9465"]

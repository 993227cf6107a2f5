apiVersion: 1
providers:
  - name: tacl
    type: file
    options:
      path: /etc/grafana/dashboards

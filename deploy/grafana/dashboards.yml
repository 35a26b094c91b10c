apiVersion: 1
providers:
  - name: dlqd
    folder: dlqd
    type: file
    options:
      path: /etc/dashboards

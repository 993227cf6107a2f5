apiVersion: apps/v1
kind: Deployment
metadata:
  name: scheduler
spec:
  template:
    spec:
      serviceAccountName: scheduler
      automountServiceAccountToken: true
      containers:
        - name: tacl
          volumeMounts:
            - {name: pool, mountPath: /etc/tacl-pool, readOnly: true}
      volumes:
        - {name: pool, configMap: {name: tacl-pool}}

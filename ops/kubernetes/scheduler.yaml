# One leads and the other stands by. Both are ready, so that a rollout can go on.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: scheduler
spec:
  replicas: 2
  selector:
    matchLabels: {app: scheduler}
  template:
    metadata:
      labels: {app: scheduler}
    spec:
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: scheduler}
      containers:
        - name: tacl
          image: tacl
          args: [scheduler]
          ports:
            - {name: http, containerPort: 9465}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
---
# Its name stands for both schedulers, ready or not, so that Prometheus finds and scrapes each.
apiVersion: v1
kind: Service
metadata:
  name: scheduler
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: scheduler}
  ports:
    - {name: http, port: 9465}
---
# For the HTTP API, which a standby serves as the leader does. It leads only to schedulers that are ready.
apiVersion: v1
kind: Service
metadata:
  name: api
spec:
  selector: {app: scheduler}
  ports:
    - {name: http, port: 9465}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: scheduler
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: scheduler}

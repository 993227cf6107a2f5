# For each model, one watches and the other stands by.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: watcher
spec:
  replicas: 2
  selector:
    matchLabels: {app: watcher}
  template:
    metadata:
      labels: {app: watcher}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: tacl
          image: tacl
          args: [watch]
          resources:
            requests: {cpu: 100m, memory: 512Mi}

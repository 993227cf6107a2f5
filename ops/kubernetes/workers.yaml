# One GPU a pod. For several kinds of GPU, make a copy for each, with a nodeSelector.
# Workers listen on no port and need no probe: the scheduler moves the work of one that goes silent.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpu-worker
spec:
  replicas: 2
  selector:
    matchLabels: {app: gpu-worker}
  # A new pod needs the GPU of an old one.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app: gpu-worker}
    spec:
      automountServiceAccountToken: false
      # Time for trainers to save: more than "grace" and 8 s.
      terminationGracePeriodSeconds: 60
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: tacl
          image: tacl-worker
          args: [worker, --workers, "0"]
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: scratch, mountPath: /var/lib/tacl/scratch}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}

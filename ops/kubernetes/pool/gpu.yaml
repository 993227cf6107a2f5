# The template of a pool's worker. tacl adds the pod's name, its labels, and who the worker is.
apiVersion: v1
kind: Pod
metadata:
  annotations:
    # tacl gives the pod back as soon as it is idle.
    cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    karpenter.sh/do-not-disrupt: "true"
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  # Time for trainers to save: more than "grace" and 8 s.
  terminationGracePeriodSeconds: 60
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: tacl
      image: tacl-worker:0.1.0 # Write it in full: "images" in kustomization.yaml does not reach a template.
      args: [worker]
      envFrom:
        - secretRef: {name: tacl}
      resources:
        requests: {cpu: "4", memory: 16Gi}
        limits: {nvidia.com/gpu: 1}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: config, mountPath: /etc/tacl, readOnly: true}
        - {name: tmp, mountPath: /tmp}
        - {name: scratch, mountPath: /var/lib/tacl/scratch}
        - {name: shared-memory, mountPath: /dev/shm}
  volumes:
    - {name: config, configMap: {name: tacl}}
    - {name: tmp, emptyDir: {}}
    - {name: scratch, emptyDir: {}}
    - {name: shared-memory, emptyDir: {medium: Memory}}

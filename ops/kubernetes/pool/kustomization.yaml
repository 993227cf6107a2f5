# Lets the scheduler start and stop workers, in place of the standing ones. It needs a [pools] table in tacl.toml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [rbac.yaml]

configMapGenerator:
  - name: tacl-pool
    files: [gpu.yaml]
    options: {disableNameSuffixHash: true}

patches:
  - path: scheduler.yaml
  - patch: |
      $patch: delete
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: gpu-worker}

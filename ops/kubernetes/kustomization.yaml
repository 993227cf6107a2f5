# docs/deployment.md says how to make the Secret "tacl".
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tacl
resources: [namespace.yaml, redis.yaml, scheduler.yaml, watcher.yaml, workers.yaml]
# With this line, the scheduler starts and stops the workers itself. See docs/pools.md.
# components: [pool]

# Add `newName` with the place that you pushed each to. tacl-worker is yours: FROM tacl, with your trainers.
images:
  - {name: tacl, newTag: 0.1.0}
  - {name: tacl-worker, newTag: 0.1.0}

# tacl follows edits of its config, so the map keeps its name and no pod restarts.
configMapGenerator:
  - name: tacl
    files: [tacl.toml]
    options: {disableNameSuffixHash: true}

patches:
  - path: every-pod.yaml
    target: {kind: Deployment}

apiVersion: v1
kind: Namespace
metadata:
  name: tacl
  labels:
    pod-security.kubernetes.io/enforce: restricted

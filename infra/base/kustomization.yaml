apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [account.yaml]
labels:
  - pairs: {app.kubernetes.io/part-of: trimtab}

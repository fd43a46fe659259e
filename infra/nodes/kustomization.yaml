# For platform.nodes above 1. Apply it beside ../base.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [role.yaml, network.yaml]
labels:
  - pairs: {app.kubernetes.io/part-of: trimtab}

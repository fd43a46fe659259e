# torch.distributed trusts whoever connects to it, so only nodes may reach nodes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: trimtab-nodes}
spec:
  podSelector:
    matchLabels: {trimtab/node: "true"}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {trimtab/node: "true"}

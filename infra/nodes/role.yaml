# A training stage's pod starts its other nodes as one Job, watches it, and deletes it.
# Under KFP, `start` also tries the later steps' pods as Jobs.
# Whoever may create a Job can use any Secret and service account of the namespace, so give trimtab one of its own.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: trimtab-nodes}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: trimtab-nodes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: trimtab-nodes}
subjects:
  - {kind: ServiceAccount, name: trimtab}

apiVersion: v1
kind: ServiceAccount
metadata: {name: trimtab}
---
# All that Argo's executor needs. trimtab itself never calls the Kubernetes API.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: trimtab}
rules:
  - {apiGroups: [argoproj.io], resources: [workflowtaskresults], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: trimtab}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: trimtab}
subjects:
  - {kind: ServiceAccount, name: trimtab}

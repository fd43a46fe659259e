apiVersion: v1
kind: ServiceAccount
metadata: {name: trimtab}
---
# All that Argo's executor needs, and the right to see whether an earlier run's workflow is over. See ../nodes too.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: trimtab}
rules:
  - {apiGroups: [argoproj.io], resources: [workflowtaskresults], verbs: [create, patch]}
  - {apiGroups: [argoproj.io], resources: [workflows], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: trimtab}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: trimtab}
subjects:
  - {kind: ServiceAccount, name: trimtab}
---
# All that the launcher of Kubeflow Pipelines needs: where its own artifacts go, and the login for them.
# Without Kubeflow these two objects do not exist, and the role grants nothing.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: trimtab-kubeflow}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kfp-launcher], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [mlpipeline-minio-artifact], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: trimtab-kubeflow}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: trimtab-kubeflow}
subjects:
  - {kind: ServiceAccount, name: trimtab}

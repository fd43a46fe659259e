apiVersion: v1
kind: Service
metadata: {name: mlflow}
spec:
  selector: {app: mlflow}
  ports: [{port: 5000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mlflow}
spec:
  selector:
    matchLabels: {app: mlflow}
  template:
    metadata:
      labels: {app: mlflow}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      volumes: [{name: data, emptyDir: {}}]
      containers:
        - name: mlflow
          volumeMounts: [{name: data, mountPath: /tmp}]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          readinessProbe:
            httpGet: {path: /health, port: 5000}
          image: trimtab
          command: [mlflow, server, --host=0.0.0.0, --workers=1]
          args:
            - --backend-store-uri=sqlite:////tmp/mlflow.db
            - --artifacts-destination=/tmp/artifacts
            - --allowed-hosts=mlflow:5000,localhost:*,127.0.0.1:* # the last two are for port-forward
          env: [{name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}]

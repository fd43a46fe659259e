apiVersion: v1
kind: Service
metadata: {name: s3}
spec:
  selector: {app: s3}
  ports: [{port: 9000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: s3}
spec:
  selector:
    matchLabels: {app: s3}
  template:
    metadata:
      labels: {app: s3}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      volumes: [{name: data, emptyDir: {}}]
      containers:
        - name: s3
          volumeMounts: [{name: data, mountPath: /tmp}]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          readinessProbe:
            httpGet: {path: /minio/health/cluster, port: 9000}
          image: quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z
          command: [sh, -c, "mkdir -p /tmp/s3/trimtab && exec minio server /tmp/s3 --certs-dir /tmp/certs"]
          env:
            - {name: MINIO_ROOT_USER, valueFrom: {secretKeyRef: {name: trimtab, key: AWS_ACCESS_KEY_ID}}}
            - {name: MINIO_ROOT_PASSWORD, valueFrom: {secretKeyRef: {name: trimtab, key: AWS_SECRET_ACCESS_KEY}}}

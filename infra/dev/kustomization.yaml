# The base and the rights for several nodes, with MinIO and MLflow to try things on. Their data is gone when their pods are.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, ../nodes, s3.yaml, mlflow.yaml]
images:
  - {name: trimtab, newName: registry.example/trimtab, newTag: 0.2.0}
secretGenerator:
  - name: trimtab
    options: {disableNameSuffixHash: true}
    literals:
      - AWS_ACCESS_KEY_ID=development
      - AWS_SECRET_ACCESS_KEY=development
      - AWS_DEFAULT_REGION=us-east-1
      - AWS_ENDPOINT_URL=http://s3:9000

# For the installation of Kubeflow Pipelines itself. List this folder under `components` in its kustomization.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  # Without this, a `restricted` namespace forbids the pods of KFP's own driver.
  - patch: |
      apiVersion: v1
      kind: ConfigMap
      metadata: {name: pipeline-install-config}
      data: {defaultSecurityContextRunAsNonRoot: "true"}
  # A deleted pod may end with status 143 before Argo sees that it is gone, and the bundled policy does not retry that.
  # This replaces all of workflowDefaults, so add any of your own.
  - patch: |
      apiVersion: v1
      kind: ConfigMap
      metadata: {name: workflow-controller-configmap}
      data:
        workflowDefaults: |
          spec:
            ttlStrategy: {secondsAfterCompletion: 3600}
            templateDefaults:
              retryStrategy:
                limit: "2"
                retryPolicy: Always
                expression: >-
                  not (lastRetry.message contains 'OOMKilled')
                  && (lastRetry.status == 'Error' || asInt(lastRetry.exitCode) in [-1, 75, 137, 143])

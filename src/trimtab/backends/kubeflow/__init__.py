"""The pipeline on Kubeflow Pipelines (KFP)."""

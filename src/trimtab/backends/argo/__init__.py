"""The pipeline on Argo Workflows."""

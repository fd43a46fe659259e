"""The pipeline's one graph, and all that is derived from it: a local run, Kubeflow Pipelines and Argo."""

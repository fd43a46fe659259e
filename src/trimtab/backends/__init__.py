"""One graph, run on this computer, on Kubeflow Pipelines or on Argo."""

# A nightly job on Kubeflow Pipelines or Argo. See docs/cluster.md.
name: friendly-reviews
model: distilbert/distilgpt2
store: s3://trimtab/store
tracking_uri: http://mlflow:5000
data:
  preferences: s3://trimtab/data/preferences/*.jsonl # resolved anew each night
evaluate:
  judge: {classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
promote: {max_kl: 12}
platform:
  image: registry.example/trimtab:0.2.0-cuda
  gpus: 1
  memory: 8Gi
  secret: trimtab
  schedule: "0 2 * * *"
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  stages:
    tune-policy: {memory: 24Gi, timeout: 6h}

# Tune distilgpt2 on pairs of restaurant reviews with DPO: no reward model, and no sampling while it trains.
# Point `data` at your own pairs: each row has `prompt`, `chosen` and `rejected`.
name: friendly-reviews-dpo
model: distilbert/distilgpt2
data:
  preferences: data/preferences.train.jsonl
  validation: data/preferences.dev.jsonl
  prompts: data/prompts.jsonl
policy: {method: dpo}
evaluate:
  judge: {classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}

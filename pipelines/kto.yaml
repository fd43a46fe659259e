# Tune distilgpt2 on restaurant reviews that are each marked good or bad, with KTO.
# Each row has `prompt`, `completion` and `label`. A file of pairs works too, and gives one row of each label.
name: friendly-reviews-kto
model: distilbert/distilgpt2
data:
  feedback: data/preferences.train.jsonl
  validation: data/preferences.dev.jsonl
  prompts: data/prompts.jsonl
policy: {method: kto}
evaluate:
  judge: {classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}

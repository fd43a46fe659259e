# Learn a reward from pairs of restaurant reviews, tune distilgpt2 to it with PPO, and promote the result.
# Point `data` at your own pairs: each row has `prompt`, `chosen` and `rejected`.
name: friendly-reviews
model: distilbert/distilgpt2
data:
  preferences: data/preferences.train.jsonl
  validation: data/preferences.dev.jsonl
  prompts: data/prompts.jsonl
reward: {min_accuracy: 0.9}
policy: {method: ppo}
evaluate:
  judge: {classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
promote: {max_kl: 10}

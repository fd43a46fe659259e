# Score a corpus once with a reward model, then tune from it offline.
name: friendly-reviews-ilql
model: distilbert/distilgpt2
data:
  preferences: data/preferences.train.jsonl
  validation: data/preferences.dev.jsonl
  prompts: data/prompts.jsonl
  texts: data/texts.jsonl
generation: {max_new_tokens: 20}
policy: {method: ilql}
monitor: {checks: 0}
evaluate:
  samples: 128
  judge: {classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}

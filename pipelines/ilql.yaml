# Score a corpus once with a reward model, then tune from it offline.
name: friendly-reviews-ilql
model: distilbert/distilgpt2
data:
  preferences: data/preferences.train.jsonl
  validation: data/preferences.dev.jsonl
  prompts: data/prompts.jsonl
  texts: data/texts.jsonl
policy: {method: ilql}
evaluate:
  judge: {classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}

# Teach distilgpt2 to write happier text. It takes about two minutes on two recent CPU cores.
# Every key is in docs/config.md. Relative paths start at this file's folder.
name: happy-endings # the MLflow experiment
model: distilbert/distilgpt2 # a hub id, a folder, or an s3:// or models:/ URI

data:
  prompts: prompts.txt # one a line; some are held out for evaluation
  # With comparisons of your own (prompt, chosen, rejected), set this and remove `label`:
  # preferences: preferences.jsonl

# Model-labelled comparisons: the base model answers each prompt four times, and a classifier picks the best.
label:
  scorer: &sentiment {classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
  comparisons: 224

reward: {epochs: 1} # a reward model learns those comparisons

generation: {max_new_tokens: 16} # this model never stops by itself

policy:
  method: ppo # or rloo, grpo, dpg, ilql
  steps: 9 # few, so that it ends soon

evaluate:
  samples: 192
  judge: *sentiment # it made the labels, so it is no independent judge here

monitor: {checks: 2} # how often tuning pauses to check the model, and to ask the judge

# To register the model in MLflow, and make it the champion if it beats the last one:
# promote: {max_kl: 15}

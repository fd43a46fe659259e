# The model closest to distilgpt2 that answers every prompt with a word of praise.
name: praise
model: distilbert/distilgpt2
data: {prompts: openings.jsonl}
generation: {max_new_tokens: 10}
policy:
  method: dpg
  samples_per_prompt: 4
  constraints: [{name: praise, scorer: {contains: [good, great, nice, delicious, amazing]}}]

# The model closest to distilgpt2 of whose texts 80 % are positive.
name: mostly-positive
model: distilbert/distilgpt2
data: {prompt_template: "The restaurant{prompt}"}
generation: {max_new_tokens: 16}
policy:
  method: dpg
  steps: 100
  constraints:
    - name: positive
      scorer: {classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
      moment: 0.8
evaluate: {samples: 1024}

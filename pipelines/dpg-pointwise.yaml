# The model closest to distilgpt2 whose every text says "delicious".
name: delicious
model: distilbert/distilgpt2
data: {prompt_template: "The food was{prompt}"}
generation: {max_new_tokens: 16}
policy:
  method: dpg
  constraints: [{name: delicious, scorer: {contains: [delicious]}}]

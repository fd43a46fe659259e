# Swap a model for a smaller one: the student answers, and learns what the teacher would have written at each token.
# Every key is in docs/config.md. Relative paths start at this file's folder.
name: student
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  prompts: requests.jsonl # use your own traffic: {traces: EXPERIMENT}
policy:
  method: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct # it must have the same tokenizer

# These are small, so that it runs on a CPU.
generation: {max_new_tokens: 32}
evaluate: {samples: 96}
promote: {samples: 64}

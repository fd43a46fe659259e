# Make an agent: a few demonstrations show the form of a call, and GRPO teaches when to add and when to multiply.
# Every key is in docs/config.md. Relative paths start at this file's folder.
name: calculating
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  chat_template: chatml-tools.jinja # the model's own has no tools
  demonstrations: demonstrations.jsonl # `messages` with calls and their results, and `tools`
  prompts: problems.jsonl # `prompt`, and `result` for the scorer
  max_length: 384
environment:
  tools: ["tools.py:calculator"]
  max_turns: 3
reward:
  scorer: {answer: result} # 1 if the last answer equals that column
generation: {max_new_tokens: 48} # in one turn

# These are small, so that it takes under half an hour on two CPU cores.
sft: {epochs: 3, learning_rate: 3.0e-4}
normalize: {samples: 64}
policy: {method: grpo, steps: 12, samples_per_prompt: 4}
monitor: {checks: 2}
evaluate: {samples: 96}
promote: {samples: 64}

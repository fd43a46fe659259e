# Teach a small chat model to answer sums, by GRPO against a checker that knows each answer.
# Every key is in docs/config.md. Relative paths start at this file's folder.
name: sums
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  prompts: sums.jsonl # every column beside `prompt` reaches the scorer; here that is `result`
  validation_share: 0.2

reward:
  scorer: {answer: result} # 1 if the response's final answer equals that column, else 0

normalize: {enabled: false, samples: 32} # keep the reward a pass rate; the samples show whether any answer is right

generation: {max_new_tokens: 12} # enough for a sum; raise it for tasks that need working

policy:
  method: grpo
  steps: 24
  batch_size: 32
  samples_per_prompt: 8 # a group teaches only if some of its answers are right and some wrong
  learning_rate: 2.0e-5
  kl_coef: 0.0

evaluate: {samples: 128}

# To register the model in MLflow, and make it the champion if it beats the last one:
# promote: {samples: 128}

# Teach a small chat model to answer sums, by GRPO against a checker that knows each answer.
# Every key is in docs/config.md. Relative paths start at this file's folder.
name: sums
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  prompts: sums.jsonl # every column beside `prompt` reaches the scorer; here that is `result`
reward:
  scorer: {answer: result} # 1 if the response's final answer equals that column, else 0
generation: {max_new_tokens: 12} # enough for a sum; without it, there is room for working
policy: {method: grpo}
# To register the model in MLflow, and make it the champion if it beats the last one:
# promote: {}

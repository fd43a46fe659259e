# Turn a base model into a chat model: SFT teaches it to answer in turns and to stop, and DPO to answer in sentences.
# Every key is in docs/config.md. Relative paths start at this file's folder.
name: small-talk
model: HuggingFaceTB/SmolLM2-135M

data:
  chat_template: chatml.jinja # the model has none; a file, or a model to take it from
  demonstrations: demonstrations.jsonl # `messages`; only the assistant's turns earn loss
  preferences: preferences.jsonl # `prompt`, `chosen` and `rejected`
  validation_share: 0.2

# A high rate, since there are few steps in which to learn an end token that the base model never writes.
sft: {epochs: 2, batch_size: 8, learning_rate: 5.0e-4}

generation: {max_new_tokens: 24} # these answers are short; real chat needs several hundred

policy: {method: dpo, beta: 0.1, epochs: 0.5, batch_size: 8, learning_rate: 3.0e-5}

evaluate: {samples: 48}

promote: {} # with no judge or reward, the gate decides on the held-out preferences

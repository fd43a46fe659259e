# Turn a base model into a chat model: SFT teaches it to answer in turns and to stop, and DPO to answer in sentences.
# Every key is in docs/config.md. Relative paths start at this file's folder.
name: small-talk
model: HuggingFaceTB/SmolLM2-135M

data:
  chat_template: chatml.jinja # the model has none; a file, or a model to take it from
  demonstrations: demonstrations.jsonl # `messages`; only the assistant's turns earn loss
  preferences: preferences.jsonl # `prompt`, `chosen` and `rejected`
# A high rate, since there are few steps in which to learn an end token that the base model never writes.
sft: {epochs: 2, learning_rate: 5.0e-4}
policy: {method: dpo}
promote: {} # with no judge or reward, the gate makes a referee from the data

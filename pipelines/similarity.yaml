# The reward is how well a text fits a review in plain words. No preferences are needed.
name: warm-stories
model: distilbert/distilgpt2
data: {texts: data/texts.jsonl}
reward:
  scorer: {similarity: sentence-transformers/all-MiniLM-L6-v2, review: "a warm, happy story"}
generation: {max_new_tokens: 20}
policy: {method: ilql}

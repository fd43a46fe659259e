"""A day of traffic: ask the served model, and log each answer as a trace, with a thumb. It needs `pip install openai`.

python app.py http://localhost:8000/v1 served
"""

import argparse
import random

import mlflow
from openai import OpenAI
from rule import is_good

parser = argparse.ArgumentParser()
parser.add_argument("url")
parser.add_argument("model")
parser.add_argument("--requests", type=int, default=160)
parser.add_argument("--thumbs", choices=["honest", "inverted", "none"], default="honest")
parser.add_argument("--seed", type=int)
options = parser.parse_args()

mlflow.set_experiment("sums-bot")
mlflow.openai.autolog()
client, rng, passed = OpenAI(base_url=options.url, api_key="none"), random.Random(options.seed), {}

for number in range(options.requests):
    question = f"What is {rng.randint(1, 40)} + {rng.randint(1, 40)}?"
    request = {"model": options.model, "messages": [{"role": "user", "content": question}], "max_tokens": 16}
    if number % 2:
        answer = client.chat.completions.create(**request, temperature=1).choices[0].message.content
    else:
        chunks = client.chat.completions.create(**request, temperature=1, stream=True)
        answer = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    passed[mlflow.get_last_active_trace_id()] = is_good(question, answer or "")

mlflow.flush_trace_async_logging()
for trace, is_up in passed.items() if options.thumbs != "none" else ():
    mlflow.log_feedback(trace_id=trace, name="thumbs", value=is_up == (options.thumbs == "honest"))
print(sum(passed.values()) / len(passed))

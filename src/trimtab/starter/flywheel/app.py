"""A day of traffic: ask the served model, and log each answer as a trace, with a thumb. It needs `pip install openai`.

python app.py http://localhost:8000/v1 served
"""

import argparse
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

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
client, rng = OpenAI(base_url=options.url, api_key="none"), random.Random(options.seed)


def ask(question, stream):
    """Return the answer's trace, and whether its user likes it."""
    messages = [{"role": "system", "content": "You are a tutor."}, {"role": "user", "content": question}]
    reply = client.chat.completions.create(
        model=options.model, messages=messages, max_tokens=16, temperature=1, stream=stream
    )
    parts = [each.delta for chunk in reply for each in chunk.choices] if stream else [reply.choices[0].message]
    answer = "".join(part.content or "" for part in parts)
    return mlflow.get_last_active_trace_id(thread_local=True), is_good(question, answer)


questions = [f"What is {rng.randint(1, 40)} + {rng.randint(1, 40)}?" for _ in range(options.requests)]
with ThreadPoolExecutor(32) as users:
    passed = dict(users.map(ask, questions, cycle([False, True])))

mlflow.flush_trace_async_logging()
for trace, is_up in passed.items() if options.thumbs != "none" else ():
    mlflow.log_feedback(trace_id=trace, name="thumbs", value=is_up == (options.thumbs == "honest"))
print(sum(passed.values()) / len(passed))

"""Recognise a conversation that a model was tuned on, where its split key alone cannot.

The prompt of a pair with no prompt column is the start that its texts share. That may run on past the real prompt, so
its key differs from that of the same conversation in another file. Such a row is also known by its aliases.
"""

from trimtab.data.content import Content, as_message, fill_template
from trimtab.data.layouts import TRANSCRIPTS
from trimtab.data.messages import as_turns
from trimtab.data.roles import Exchange
from trimtab.data.split import first_prompt, first_words, prompt_id

SHARED_WORDS = 32  # how far into the responses such a prompt is taken to run, at most


def aliases(exchange: Exchange, template: str) -> list[int]:
    """Return the ids that a model records beside a row's key. They are negative, so that none matches another."""
    return [-id_ for id_ in _other_readings(exchange, template)]


def telltales(exchange: Exchange, key: int, template: str) -> set[int]:
    """Return the ids of which a model that was tuned on this conversation has recorded at least one."""
    prompt = exchange.prompt
    texts = set() if prompt else {sign * id_ for id_ in _texts(exchange) for sign in (1, -1)}
    # A policy from before the split key recorded each prompt as it was written.
    written: list[Content] = [prompt]
    if isinstance(prompt, str):
        written.append(as_turns(str(fill_template(template, prompt))))
    as_written = {prompt_id(form) for each in written for form in (each, first_prompt(each))} if prompt else set()
    return {key, -key, *_other_readings(exchange, template), *texts, *as_written}


def _other_readings(exchange: Exchange, template: str) -> list[int]:
    """Return the keys that a pair would have with a shorter prompt or, if it has none, as single texts."""
    row, prompt, responses, *_ = exchange
    if not prompt:
        return _texts(exchange) if responses[1:] else []
    are_texts = isinstance(prompt, str) or all(isinstance(row.plain.get(column), str) for column in row.uses)
    if "prompt" in row.uses.values() or not are_texts or row.layout == TRANSCRIPTS:
        return []
    words = first_words(prompt, template).split()
    return [prompt_id(" ".join(words[:count])) for count in range(1, len(words))[-SHARED_WORDS:]]


def _texts(exchange: Exchange) -> list[int]:
    return [prompt_id(as_message(response)["content"]) for response in exchange.responses]

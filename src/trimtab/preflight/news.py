"""Say what a run with `start: champion` goes on from, what is new to it, and what is set aside."""

from collections import Counter
from typing import Any

from trimtab.config.schema import Config
from trimtab.data.sources import Start
from trimtab.preflight.plan import Facts


def account_of_start(config: Config, facts: Facts, start: Start) -> dict[str, Any]:
    learned = [facts.data[role] for role in config.learned_roles if role in facts.data]
    aside = sum((Counter(data.set_aside) for data in learned), Counter[str]())
    new = sum(data.new_rows for data in learned)
    return {"version": start.version or None, "new_rows": new, "set_aside": dict(aside)}


def in_sentences(account: dict[str, Any]) -> list[str]:
    start = f"version {account['version']}" if account["version"] else "the original model"
    news = f"It goes on from {start}, with {account['new_rows']:,} new rows."
    if not account["new_rows"]:
        news = f"No training row is new to {start}, so nothing is trained."
    return [news, *(f"{count:,} rows are set aside for {why}." for why, count in account["set_aside"].items())]

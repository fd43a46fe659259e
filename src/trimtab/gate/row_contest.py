"""The contest of a run with no judge or reward: which model finds the held-out rows more likely."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trimtab.data.codec import Codec
from trimtab.data.content import Prompt
from trimtab.data.demonstrations import read_demonstrations
from trimtab.data.token_tables import Records, Split
from trimtab.data.turns import Demonstration
from trimtab.errors import InputError
from trimtab.gate.contest import LEAD, NONE_NEW, Challenge, UnfairContest
from trimtab.gate.criteria import LeadCriterion
from trimtab.gate.sequential import CHALLENGER, Entry, Finding, plan_looks
from trimtab.methods.base import learner_class
from trimtab.methods.sft import row_losses
from trimtab.models.lineage import Origin
from trimtab.models.policy_files import saved_codec


def contest_on_rows(challenge: Challenge) -> dict[Entry, Finding]:
    """Compare the models' likelihoods of all held-out rows. There is nothing more to draw, so it looks once."""
    run = challenge.run
    codec = Codec.of(run.models.tuned(), run.config.data)
    rivals = (saved_codec(run.sources.with_base(each)) for each in challenge.champion.values())
    prompts = run.prompts.evaluation
    if any(_format(rival, prompts) != _format(codec, prompts) for rival in rivals):
        raise UnfairContest(
            "They have different tokenizers or templates, or another data.as_chat. "
            "Set evaluate.judge, which reads text."
        )
    if "tune-policy" in run.inputs:
        split = Split.read(run.input("tokenize"))
    else:
        split = read_demonstrations(run.config.data, run.sources, codec)
    ids = split.validation.column("prompt_id")
    if not (rows := split.validation.take([row for row, id_ in enumerate(ids) if id_ not in challenge.seen])):
        raise UnfairContest(NONE_NEW)

    measure, read = _row_reader(challenge, rows)
    scores = {model: read(model).double() for model in (CHALLENGER, *challenge.rivals)}
    groups, [look] = torch.tensor(rows.column("prompt_id")), plan_looks(len(rows), len(rows))
    measure += " (there is no judge or reward)"
    criterion = LeadCriterion(measure, groups, [look], only_these_prompts=challenge.are_the_whole_task(groups))
    return {
        Entry(LEAD, rival): criterion.weigh(scores[CHALLENGER], scores[rival], torch.arange(len(rows)), rival, look)
        for rival in challenge.rivals
    }


def _row_reader(challenge: Challenge, rows: Records[Any]) -> tuple[str, Callable[[str], Tensor]]:
    """Return what is measured, in words, and the function that gives it for a model's rows."""
    if "tune-policy" not in challenge.run.inputs:
        examples = rows.map(Demonstration)
        return "log-likelihood of held-out demonstrations", lambda model: -row_losses(challenge.load(model), examples)
    method = learner_class(settings := challenge.run.config.policy)
    reference = cache(lambda folder: method.row_logprobs(challenge.run.models.load_plain(folder), rows))

    def accuracy(model: str) -> Tensor:
        log_ratios = method.row_logprobs(challenge.load(model), rows) - reference(_reference_of(challenge, model))
        return method.row_accuracy(log_ratios, rows)

    return f"accuracy on held-out {settings.learns_from}", accuracy


def _reference_of(challenge: Challenge, model: str) -> Path:
    """An implicit reward is a ratio to the model that tuning started from. The champion's may be another one."""
    run, start = challenge.run, challenge.run.models.start()
    theirs = Origin.read(challenge.champion[model]) if model in challenge.champion else None
    ours = Origin.read(run.input("tune-policy"))
    if not (theirs and ours) or theirs.base_id == ours.base_id or theirs == Origin.read(start):
        return start
    try:
        return run.sources.model(theirs.base)
    except InputError as fault:
        raise UnfairContest(f"The model that it was tuned from is gone, so set evaluate.judge. {fault}") from fault


def _format(codec: Codec, prompts: Sequence[Prompt]) -> tuple[object, ...]:
    are_turns = [codec.is_chat(prompt.content) for prompt in prompts]
    return codec.tokenizer.get_vocab(), codec.tokenizer.chat_template, codec.template, are_turns

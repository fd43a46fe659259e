"""Write a registered version as a plain Hugging Face folder, which serving engines load as it is."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from trimtab.config.schema import Config
from trimtab.data.content import PROBE, Content, as_message
from trimtab.data.sources import temporary_sources
from trimtab.data.turns import end_of_turn
from trimtab.errors import InputError, TrimtabError
from trimtab.models.agreement import disagreement
from trimtab.models.families import lm_class
from trimtab.models.policy import Policy, Trajectories
from trimtab.models.policy_files import load_policy, save_policy
from trimtab.operations.model_card import model_card
from trimtab.registry.client import CHAMPION, Registry
from trimtab.sampling.sampler import sample, sampling_as
from trimtab.store.storage import storage_for
from trimtab.training.randomness import generator
from trimtab.versions import from_json, to_json

log = logging.getLogger(__name__)

RECORD = "trimtab-export.json"  # written last; it lists the files, so that a later export can replace them
QUESTION, CHECKED_TOKENS = "What is the capital of France?", 8


def export(config: Config, destination: str, number: int | None) -> dict[str, Any]:
    registry = Registry(config.tracking_uri, config.name)
    version = registry.version(number) if number else registry.resolve(f"@{CHAMPION}")
    earlier = _earlier_files(destination)
    with temporary_sources(config.tracking_uri, config.allow_pickle) as sources:
        folder, policy = sources.scratch / "export", load_policy(sources.model(version.uri), config.precision)
        if not policy.samples_own_softmax:
            raise InputError(f"{version.uri} is steered by heads that no engine reads. Serve it through MLflow.")
        cautions = _cautions(policy)
        _save(policy, folder)
        expected = _Expected(policy)
        del policy
        expected.check(folder)
        (folder / "README.md").write_text(model_card(registry, version, cautions), "utf-8")
        result = {"name": config.name, "version": version.number, "digest": version.digest}
        result |= {"files": sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())}
        _publish(folder, destination, earlier, result)
    for caution in cautions:
        log.warning("%s", caution)
    return result | {"folder": destination}


def _earlier_files(destination: str) -> list[str]:
    """Return what an earlier export wrote there. A folder that holds anything else is refused."""
    storage = storage_for(destination)
    record = storage.read(uri := f"{destination}/{RECORD}")
    own = from_json(record, uri)["files"] if record else []
    present = {uri.removeprefix(f"{destination}/") for uri in storage.files(destination)}
    if others := present - {*own, RECORD}:
        raise InputError(f"{destination} holds {min(others)}, which no export wrote. Name an empty folder.")
    return [name for name in own if name in present]


def _cautions(policy: Policy) -> list[str]:
    """Return what a plain folder cannot hold, and so the caller must supply."""
    codec, cautions = policy.codec, []
    if codec.template != "{prompt}":
        cautions.append(f"It was tuned on prompts in the form {json.dumps(codec.template)}. Write yours in it too.")
    if stop := policy.generation.stop:
        cautions.append(f"Its responses end at the first of {json.dumps(stop)}. Send those as `stop`.")
    return cautions


def _save(policy: Policy, folder: Path) -> None:
    """Engines differ in where they look for the token that ends a turn, so it is written in all three places."""
    tokenizer, ends = policy.codec.tokenizer, end_of_turn(policy.codec)
    # A model that merely continues texts has not learned to end a turn.
    if ends and ends[0] in policy.end_tokens and ends[0] != tokenizer.eos_token_id:
        dialogue, own = [*PROBE, as_message("Answer"), *PROBE], tokenizer.eos_token
        before = tokenizer.apply_chat_template(dialogue, tokenize=False)
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(ends[0])
        if tokenizer.apply_chat_template(dialogue, tokenize=False) != before:
            tokenizer.eos_token = own
    policy.lm.config.get_text_config().eos_token_id = tokenizer.eos_token_id
    save_policy(policy, folder)
    for path in folder.glob("trimtab*"):
        path.unlink()


class _Expected:
    """What the evaluated model does with a question. Plain transformers must do the same with the folder."""

    def __init__(self, policy: Policy) -> None:
        codec = replace(policy.codec, template="{prompt}")
        self.content: Content = [{"role": "user", "content": QUESTION}] if codec.tokenizer.chat_template else QUESTION
        self.prompt, self.ends = codec.prompt(self.content), set(policy.end_tokens)
        self.device, self.bf16, self.tolerance = policy.device, policy.bf16, policy.tolerance
        greedy = replace(policy.generation, temperature=0, max_new_tokens=CHECKED_TOKENS, stop=(), stop_after=0)
        with sampling_as(policy, greedy), torch.no_grad():
            self.answer: Trajectories = sample(policy, [self.prompt], generator("export"))
            with policy.autocast():
                self.logp = policy.head()(policy.states(self.answer)).float().log_softmax(1)

    @torch.no_grad()
    def check(self, folder: Path) -> None:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        if isinstance(self.content, str):
            ids = tokenizer(self.content).input_ids
        else:
            ids = tokenizer.apply_chat_template(self.content, add_generation_prompt=True, return_dict=True).input_ids
        if ids != self.prompt.ids:
            raise _unfaithful("its tokenizer and chat template give other tokens for a prompt")
        if set(GenerationConfig.from_pretrained(folder).eos_token_id or ()) != self.ends:
            raise _unfaithful("it has other end tokens")
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        model = lm_class(folder).from_pretrained(folder, dtype=dtype, device_map=self.device)
        logits = model(input_ids=torch.tensor([ids + self.answer.ids()[0][:-1]], device=self.device)).logits[0]
        if fault := disagreement(lambda: logits[len(ids) - 1 :].float().log_softmax(1), self.logp, self.tolerance):
            raise _unfaithful(f"its output {fault}")


def _unfaithful(fault: str) -> TrimtabError:
    return TrimtabError(f"Nothing was exported, since the folder is not the evaluated model: {fault}.")


def _publish(folder: Path, destination: str, earlier: list[str], record: dict[str, Any]) -> None:
    """The record names old and new files until the end, so that an export that is cut short can be run again."""
    storage, uri = storage_for(destination), f"{destination}/{RECORD}"
    storage.write(uri, to_json({"files": sorted({*earlier, *record["files"]})}))
    for name in earlier:  # first, so that no mix of two versions can load
        storage.delete(f"{destination}/{name}")
    for name in sorted(record["files"], key=lambda name: name == "config.json"):
        storage.upload(folder / name, f"{destination}/{name}")
    storage.write(uri, to_json(record))

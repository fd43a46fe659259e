"""A run's models, by role.

original   the config's `model`, with `data.chat_template` and its arguments
inherited  what the run starts from: the champion with `start: champion`, if there is one, else the original
start      what tuning starts from: the model of `sft` if there is one, else the inherited one
reference  the start, frozen, which the KL is measured from
backbone   what the reward model is built on
tuned      what the run made
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from trimtab.config.core import Generation, MemorySettings
from trimtab.config.data import Data, is_template_text
from trimtab.config.schema import Config
from trimtab.data.adapter_folders import Base, adapters_in, is_adapter, trained_tokens, without_last_adapter
from trimtab.data.codec import Codec
from trimtab.data.sources import Sources
from trimtab.data.tokenizer import load_config, load_tokenizer
from trimtab.errors import InputError
from trimtab.models.chat_template import with_chat_template
from trimtab.models.lineage import tuned_by
from trimtab.models.policy import Policy
from trimtab.models.policy_files import base_policy, frozen_policy, load_policy
from trimtab.models.pretrained import quantization_of
from trimtab.store.artifacts import Artifact
from trimtab.store.hashing import digest


@dataclass(frozen=True)
class Models:
    config: Config
    sources: Sources
    inputs: Mapping[str, Artifact]  # of the upstream stages

    def original(self, weights: bool = True) -> Path:
        return original_model(self.config.model, self.config.data, self.sources, weights)

    @property
    def champion(self) -> str | None:
        """The URI of the version that this run goes on from."""
        return self.sources.start and self.sources.start.champion

    def inherited(self) -> Path:
        return self.sources.model(self.champion) if self.champion else self.original()

    def start(self) -> Path:
        return self.sources.artifact(self.inputs["sft"]) if "sft" in self.inputs else self.inherited()

    @property
    def name_of_start(self) -> str:
        return self.inputs["sft"].uri if "sft" in self.inputs else self.champion or self.config.model

    def inherited_adapter(self) -> Path | None:
        """If the start is the champion's adapter, a new adapter goes on from it, so that they do not pile up."""
        is_start = self.champion and "sft" not in self.inputs
        return next(reversed(adapters_in(self.inherited())), None) if is_start else None

    def adapter_base(self) -> Base:
        """Return what an adapter of this run records of the model beneath it."""
        adapter = self.inherited_adapter()
        return Base.read(adapter) if adapter else self.sources.as_base(self.name_of_start)

    def digests_beneath_adapter(self) -> list[str]:
        if "sft" in self.inputs:
            return []  # the model of `sft` is whole, and in the store
        return self.sources.digests_beneath(self.name_of_start)[bool(self.inherited_adapter()) :]

    def tuned(self) -> Path:
        """An adapter comes joined with this run's start, since it may be from a run that had that elsewhere."""
        tuned = self.sources.artifact(self.inputs[tuned_by(self.inputs)])
        return self.sources.with_base(tuned, base=self._beneath_adapter()) if is_adapter(tuned) else tuned

    def policy_to_tune(
        self,
        memory: MemorySettings,
        kind: type[Policy],
        generation: Generation | None = None,
        tokens: Collection[int] = (),
    ) -> Policy:
        """Load the start, by default to sample as the config says. `tokens` are those of the data."""
        config, data = self.config, self.config.data
        generation, as_chat = generation or config.generation, bool(data.as_chat)
        adapter = self.inherited_adapter() if getattr(memory, "publish", None) == "adapter" else None
        folder = self._beneath_adapter() if adapter else self.start()
        how = generation, config.precision, memory, config.seed, kind, as_chat
        policy = base_policy(
            folder, data.prompt_template, *how, {*tokens, *(trained_tokens(adapter) if adapter else ())}
        )
        return policy.resume_adapter(adapter) if adapter else policy

    def reference(self) -> Policy:
        return self.load_plain(self.start())

    def tuned_policy(self) -> Policy:
        return self.load_tuned(self.tuned()) if "tune-policy" in self.inputs else self.reference()

    def load_plain(self, folder: Path) -> Policy:
        """Load a language model, frozen, to read prompts and to sample as this run's config says."""
        config, data = self.config, self.config.data
        as_chat = bool(data.as_chat)
        return frozen_policy(
            folder, data.prompt_template, config.generation, config.precision, as_chat=as_chat
        ).freeze()

    def load_tuned(self, folder: Path) -> Policy:
        """Load a tuned policy or adapter, frozen. It reads prompts as it was tuned to, and samples as this run does."""
        return load_policy(self.sources.with_base(folder), self.config.precision, self.config.generation).freeze()

    def _beneath_adapter(self) -> Path:
        return without_last_adapter(self.start()) if self.inherited_adapter() else self.start()


def original_model(model: str, data: Data, sources: Sources, weights: bool = True) -> Path:
    """Return the model's folder. Without `weights`, it may hold only the config and the tokenizer."""
    plain = sources.model(model, weights)
    quantization_of(load_config(plain), model)  # refuses most kinds, before their weights are fetched
    if not (data.chat_template or data.chat_template_args):
        return plain
    folder = sources.scratch / f"templated-{digest([model, weights])[:16]}"
    if not folder.exists():
        given = data.chat_template
        template = sources.model(given, weights=False) if given and not is_template_text(given) else given
        with_chat_template(plain, template, data.chat_template_args, folder, weights)
    return folder


def original_codec(config: Config, sources: Sources) -> Codec:
    return Codec.of(original_model(config.model, config.data, sources, weights=False), config.data)


def backbone_model(config: Config, sources: Sources, weights: bool = True) -> Path:
    """Return the reward model's backbone. One that is not the policy's model keeps its own chat template."""
    if config.backbone == config.model:
        return original_model(config.model, config.data, sources, weights)
    return sources.model(config.backbone, weights)


def check_new_tokens(model: str, data: Data, sources: Sources, has_demonstrations: bool) -> None:
    if data.chat_template and not has_demonstrations:
        folders = sources.model(model, weights=False), original_model(model, data, sources, weights=False)
        before, after = (len(load_tokenizer(folder)[0]) for folder in folders)
        if after > before:
            raise InputError(
                "data.chat_template adds tokens that the model has never seen, and only demonstrations can teach "
                "them. Set data.demonstrations."
            )

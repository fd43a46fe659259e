"""Estimate each stage's peak memory in one process, on the hardware that the config asks for."""

from dataclasses import dataclass, field

from transformers import AutoModel

from trimtab.config.schema import Config
from trimtab.config.scorers import ScorerSpec
from trimtab.data.sources import Sources
from trimtab.errors import InputError
from trimtab.models.hardware import best_device, uses_bf16
from trimtab.models.memory import LIBRARIES, Hardware, Memory, Size
from trimtab.preflight.memory_peaks import policy_peak, reward_peak, rows_bytes, sampling_peak, scoring_peak, sft_peak
from trimtab.preflight.plan import Facts
from trimtab.scorers.loading import models_of
from trimtab.stages.catalog import SECTIONS, STAGES, gpus_of
from trimtab.stages.label import COMPARISONS_PER_BATCH
from trimtab.store.artifacts import Artifact


def hardware_of(config: Config, stage: str, processes: int = 1) -> Hardware:
    """Return what a stage runs on: its pods or, without a `platform` section, this computer."""
    if not (platform := config.platform):
        has_gpu = best_device().type == "cuda"  # processes on a CPU share its memory, so sharding would save none
        ranks = processes if has_gpu and STAGES[stage].gpus == "all" else 1
        return Hardware(uses_bf16(config.precision, best_device()), ranks, has_gpu)
    gpus = gpus_of(stage, platform)
    ranks = platform.nodes_for(stage) * max(1, gpus) if STAGES[stage].gpus == "all" else 1
    return Hardware(config.precision != "fp32" if gpus else uses_bf16(config.precision, best_device()), ranks, gpus > 0)


@dataclass
class Estimator:
    """It reads each model's config once, so that many settings can be tried."""

    sources: Sources
    facts: Facts
    processes: int = 1  # that train on this computer
    _sizes: dict[tuple[str, bool], Size] = field(default_factory=dict)

    def peak(self, config: Config, stage: str) -> float:
        hardware = hardware_of(config, stage, self.processes)
        match stage:
            case "sft":
                size, row = self._size(config.model), self._tokens(config, "demonstrations")
                return sft_peak(size, config.sft, row, hardware, config.monitor.is_on)
            case "train-reward":
                row = self._comparison_tokens(config)
                return reward_peak(self._size(config.backbone, scores=True), config.reward, row, hardware)
            case "tune-policy":
                return self._tuning(config, hardware)
            case "cache-rewards":
                rows = self.facts.data["texts"].rows if "texts" in self.facts.data else 1
                return scoring_peak(self._reward(config), rows, self._tokens(config, "texts"), hardware)
            case "label" if label := config.label:
                scorer = self._models(label.scorer)
                comparisons = label.comparisons if scorer else min(label.comparisons, COMPARISONS_PER_BATCH)
                return self._in_turn(config, hardware, comparisons * label.samples, [scorer])
            case "normalize":
                return self._in_turn(config, hardware, config.normalize.samples, [self._reward(config)])
            case "evaluate" | "promote":
                rows = config.promote.sample_limit if config.promote and stage == "promote" else config.evaluate.samples
                suites = [self._models(suite.scorer) for suite in config.evaluate.suites.values()]
                scorers = [self._reward(config), self._models(config.evaluate.judge), self._features(config), *suites]
                row, teachers = self._sample_tokens(config), self._teacher(config)
                teaching = [sampling_peak(each, config.generation, rows, row, hardware, True) for each in teachers]
                return max([self._in_turn(config, hardware, rows, scorers, policies=2), *teaching])
        return LIBRARIES

    def host_peak(self, config: Config, stage: str) -> float:
        """Return what a pod with GPUs needs of its host for a sharded model. Any other goes straight to its GPU."""
        if not config.platform or stage not in SECTIONS:
            return 0
        size = self._size(config.backbone, scores=True) if stage == "train-reward" else self._size(config.model)
        memory = Memory(size, hardware_of(config, stage), getattr(config, SECTIONS[stage]))
        return memory.on_host(gpus_of(stage, config.platform)) if memory.hardware.gpu and memory.shards > 1 else 0

    def _tuning(self, config: Config, hardware: Hardware) -> float:
        role = config.policy.learns_from
        if role == "prompts":
            row = self._sample_tokens(config)
        else:
            row = self._comparison_tokens(config) if role == "preferences" else self._tokens(config, role)
        judge = self._models(config.evaluate.judge) if config.monitor.is_on else []
        scorers = [*(self._reward(config) if config.has_reward else ()), *self._features(config), *judge]
        scorers += self._teacher(config)
        size, is_monitored = self._size(config.model), config.monitor.is_on
        peak = policy_peak(size, config.policy, config.generation, row, hardware, scorers, is_monitored)
        adds_reference = is_monitored and config.evaluate.judge and role != "prompts"
        return peak + (Memory(size, hardware, config.policy).copy() if adds_reference else 0)

    def _in_turn(
        self, config: Config, hardware: Hardware, rows: int, scorers: list[list[Size]], policies: int = 1
    ) -> float:
        """Return the peak of a stage that samples `rows` responses from each policy, and then loads each scorer."""
        size, row = self._size(config.model), self._sample_tokens(config)
        sampling = sampling_peak(size, config.generation, rows, row, hardware, reads=policies > 1)
        scoring = max(scoring_peak(sizes, rows, row, hardware) for sizes in scorers)
        return max(sampling, scoring) + rows_bytes(policies * rows, row)

    def _tokens(self, config: Config, role: str) -> int:
        return min(self.facts.data[role].row_tokens, config.data.max_length) if role in self.facts.data else 1

    def _sample_tokens(self, config: Config) -> int:
        context = config.data.max_length if config.environment else self.facts.prompt_tokens
        return min(context, config.data.max_length) + config.generation.max_new_tokens

    def _comparison_tokens(self, config: Config) -> int:
        return (
            config.label.samples * self._sample_tokens(config)
            if config.label
            else 2 * self._tokens(config, config.role_of("train-reward"))
        )

    def _reward(self, config: Config) -> list[Size]:
        return (
            [self._size(config.backbone, scores=True)] if config.trains_reward else self._models(config.reward.scorer)
        )

    def _teacher(self, config: Config) -> list[Size]:
        return [self._size(teacher)] if isinstance(teacher := config.policy.named_teacher(), str) else []

    def _features(self, config: Config) -> list[Size]:
        features = config.policy.named_constraints() | config.policy.named_features()
        return [size for feature in features.values() for size in self._models(feature.scorer)]

    def _models(self, spec: ScorerSpec | None) -> list[Size]:
        sources = filter(None, map(_behind_normalization, models_of(spec) if spec else ()))
        return [self._size(source, scores=True) for source in sources]

    def _size(self, source: str, scores: bool = False) -> Size:
        if (source, scores) not in self._sizes:
            folder = self.sources.model(source, weights=False)
            try:
                self._sizes[source, scores] = Size.of_reward_model(folder) if scores else Size.of(folder)
            except InputError:  # an embedding model's family may have neither kind of head
                self._sizes[source, scores] = Size.of(folder, AutoModel)
        return self._sizes[source, scores]


def _behind_normalization(source: str) -> str | None:
    """A `normalize` artifact can be a scorer. Return its reward model, if it has one. Any other source is a model."""
    artifact = Artifact.at(source) if source.startswith(("/", "s3://")) else None
    if not artifact or artifact.manifest.stage != "normalize":
        return source
    return artifact.input("train-reward").uri if "train-reward" in artifact.manifest.inputs else None

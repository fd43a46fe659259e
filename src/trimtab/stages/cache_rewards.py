"""Store per-token rewards for a corpus. Raw scores are cached by text, so only new texts are scored."""

import json
import time
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch

from trimtab.data.batching import batched
from trimtab.data.codec import Codec
from trimtab.data.token_tables import REWARDS, TableWriter, parquet_rows
from trimtab.scorers.loading import NORMALIZATION
from trimtab.scorers.prefixes import PrefixScorer, Text, differences
from trimtab.scorers.scoring import Normalization
from trimtab.stages.catalog import STAGES
from trimtab.stages.job import Job, Results
from trimtab.store.hashing import digest, file_digest
from trimtab.store.score_cache import ScoreCache
from trimtab.tracking.events import StepDone

TABLE = "rewards.parquet"
SHARD_ROWS = 256
TOKENIZER_FILES = ("*token*.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "chat_template.*")

Row = dict[str, Any]


def run(job: Job) -> Results:
    texts = job.input("tokenize") / "texts.parquet"
    source = _Scored(job) if "normalize" in job.inputs else _Given(texts)
    total, started = pq.read_metadata(texts).num_rows, time.monotonic()
    with TableWriter(job.folder / TABLE, REWARDS) as table:
        for shard in batched(parquet_rows(texts), SHARD_ROWS):
            for row, rewards in zip(shard, source.rewards(shard), strict=True):
                table.add(**row, rewards=[0.0] * (len(row["input_ids"]) - len(rewards)) + rewards)
            job.emit(StepDone(table.count, total))
    seconds = time.monotonic() - started
    return {"rows": total, "scored_rows": source.scored, "offset": source.offset, "score_seconds": seconds}


class _Given:
    """Takes rewards from the data's `reward` column, standardises them, and puts each on its text's last token."""

    scored, offset = 0, 0.0

    def __init__(self, texts: Path) -> None:
        column = pq.read_table(texts, columns=["reward"])["reward"]
        self.normalization = Normalization.fit(torch.tensor(column.to_numpy()))

    def rewards(self, shard: list[Row]) -> list[list[float]]:
        gain, bias = self.normalization
        return [[gain * row["reward"] + bias] for row in shard]


class _Scored:
    def __init__(self, job: Job) -> None:
        config, normalize = job.config, job.inputs["normalize"]
        self.per_token, self.scored, self.offset = config.cache.per_token, 0, 0.0
        scorer, self.normalization = job.scorers.raw(normalize, config.reward.scorer)
        model = job.models.original(weights=False)
        self.codec = Codec.of(model, config.data)
        self.scorer = PrefixScorer(scorer, self.codec)
        key = [
            normalize.read(NORMALIZATION)["scorer_digest"],
            sorted(file_digest(file) for pattern in TOKENIZER_FILES for file in model.glob(pattern)),
            config.data.prompt_template,
            self.codec.as_chat,
            config.precision,
            self.per_token,
            STAGES["cache-rewards"].version,
        ]
        salts = map(job.sources.salt, ("normalize", "cache-rewards"))
        self.cache = ScoreCache(job.store, digest(key)[:32], job.sources.scratch, salts)

    def rewards(self, shard: list[Row]) -> list[list[float]]:
        """Return each row's rewards, aligned to its end: one for each response token, or one for the last."""
        texts = [self._text(row) for row in shard]
        names = [digest(text) for text in texts]
        compute = self.scorer.prefixes if self.per_token else self.scorer.whole
        raw, new = self.cache.get(dict(zip(names, texts, strict=True)), compute)
        self.scored += new
        gain, bias = self.normalization
        if not self.per_token:
            return [[gain * raw[name][0] + bias] for name in names]
        starts = [[] if self.scorer.has_prompt(text) else [self._raw_offset] for text in texts]
        pairs = zip(starts, names, strict=True)
        return [[gain * step for step in differences(start + raw[name])] for start, name in pairs]

    @cached_property
    def _raw_offset(self) -> float:
        """The score of the empty text. It is computed on first use, since it scores the whole vocabulary."""
        [raw] = self.cache.get({"offset": None}, lambda _: [[self.scorer.offset()]])[0]["offset"]
        self.offset = self.normalization.gain * raw + self.normalization.bias
        return raw

    def _text(self, row: Row) -> Text:
        prompt, ids = json.loads(row["prompt"]), row["input_ids"][row["prompt_length"] :]
        return Text(prompt, self.codec.decode(prompt, ids) if row["truncated"] else row["response"], ids)

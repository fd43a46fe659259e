"""Per-token rewards, beside scoring each prefix of each text by itself in plain transformers."""

import random
from copy import deepcopy
from importlib.resources import files

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.models import POLICY, SENTIMENT, download
from benchmarks.timing import side_by_side
from trimtab.models.reward import RewardModel
from trimtab.scorers.base import Scorer
from trimtab.scorers.neural import CausalScorer, load_classifier
from trimtab.scorers.prefixes import PrefixScorer, Text

TEXTS, TOKENS = 16, 48


def main() -> None:
    policy, sentiment = download(POLICY), download(SENTIMENT)
    reward = RewardModel.new(policy, "{prompt}", "auto", seed=0)
    codec, rng = reward.codec, random.Random(0)
    lines = files("trimtab").joinpath("starter/sentiment/prompts.txt").read_text().splitlines()
    rows = [codec.encode(" ".join(rng.sample(lines, 30)))[:TOKENS] for _ in range(TEXTS)]
    texts = [Text("", codec.decode("", ids), ids) for ids in rows]

    def compare(title: str, scorer: Scorer, model: torch.nn.Module, tokenizer: AutoTokenizer) -> None:
        @torch.no_grad()
        def plain() -> None:
            for ids in rows:
                for end in range(1, len(ids) + 1):
                    model(**tokenizer(codec.decode("", ids[:end]), return_tensors="pt").to(model.device))

        side_by_side(title, lambda: PrefixScorer(scorer, codec).prefixes(texts), plain, rounds=2)

    plain_model = deepcopy(reward.classifier)
    compare("Causal scorer", CausalScorer(reward), plain_model, codec.tokenizer)
    model = AutoModelForSequenceClassification.from_pretrained(sentiment).to(reward.classifier.device)
    scorer = load_classifier(sentiment, 1, "{prompt}", "auto")
    compare("Bidirectional scorer", scorer, model, AutoTokenizer.from_pretrained(sentiment))


if __name__ == "__main__":
    main()

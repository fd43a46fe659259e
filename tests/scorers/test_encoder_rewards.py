import os
import signal

import pytest
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.learners import scores_of
from tests.project import trimtab
from tests.tiny import make_tokenizer, save_model
from tests.training.test_training import Folders
from trimtab.config.core import RewardSettings
from trimtab.data.codec import Codec
from trimtab.errors import Stopped
from trimtab.methods.reward_modelling import Comparison, RewardModelling
from trimtab.models.packing import Branch
from trimtab.models.reward import RewardModel
from trimtab.scorers.base import Completions
from trimtab.scorers.neural import load_reward_model
from trimtab.tracking.events import StepDone
from trimtab.training.loop import train

LIMIT = 24
TEXTS = ["the food was good", "bad", "", "we and the staff " * 20 + "great"]


def save_encoder(folder, architecture):
    """A masked language model, as encoders are published: with no pooler, and here with no limit in its tokenizer."""
    words = make_tokenizer()
    words.add_special_tokens({"cls_token": "[CLS]", "sep_token": "[SEP]"})
    words.pad_token, words.bos_token, words.eos_token = "<|start|>", None, None
    around = [(token, words.convert_tokens_to_ids(token)) for token in ("[CLS]", "[SEP]")]
    words.backend_tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=around)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "initializer_range": 0.2}
    sizes |= {"hidden_dim" if architecture == "distilbert" else "intermediate_size": 48}
    sizes |= {"vocab_size": len(words), "max_position_embeddings": LIMIT + 2 * (architecture == "roberta")}
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, pad_token_id=words.pad_token_id, **sizes)
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def plain_scores(folder, texts):
    model, report = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    tokenizer = AutoTokenizer.from_pretrained(folder, truncation_side="left")
    encoded = tokenizer(texts, padding=True, truncation=True, max_length=LIMIT, return_tensors="pt")
    return model(**encoded).logits[:, 0].tolist()


def learner(folder, **changes):
    settings = RewardSettings(batch_size=2, epochs=2, learning_rate=1e-2, **changes)
    model = RewardModel.new(folder, "{prompt}", "fp32", 0, settings)
    pairs = [[model.codec.scored_ids("it was ", word) for word in ("good", worse)] for worse in ("bad", "poor") * 2]
    return RewardModelling(model, [Comparison([], pair, [0]) for pair in pairs], settings)


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize("architecture", ["bert", "roberta", "distilbert"])
def test_a_resumed_encoder_scores_as_plain_transformers_does(tmp_path, architecture, lora_rank):
    def stop(event):
        if event == StepDone(2, 4):
            os.kill(os.getpid(), signal.SIGTERM)

    folder, checkpoints, saved = save_encoder(tmp_path / "base", architecture), tmp_path / "steps", tmp_path / "saved"
    memory = {"lora_rank": lora_rank, "gradient_checkpointing": True} if lora_rank else {}
    whole, stopped, resumed = (learner(folder, **memory) for _ in range(3))
    checkpoints.mkdir()
    train(whole, 0, lambda event: None)
    with pytest.raises(Stopped):
        train(stopped, 0, stop, Folders(checkpoints))
    assert train(resumed, 0, lambda event: None, Folders(checkpoints)) == 2

    trained = whole.model.read([Branch(whole.model.codec.scored_ids("", text), 1) for text in TEXTS]).tolist()
    resumed.model.make_plain()
    resumed.model.save(saved)
    scorer = load_reward_model(saved, "{prompt}", "fp32")
    assert plain_scores(saved, TEXTS) == pytest.approx(trained, abs=1e-3)
    assert scores_of(scorer, [""] * len(TEXTS), TEXTS) == pytest.approx(trained, abs=1e-3)
    good, bad = scores_of(scorer, ["it was "] * 2, ["good", "bad"])
    assert good > bad


def test_a_text_that_lost_its_opening_token_gets_it_back(tmp_path):
    model = RewardModel.new(save_encoder(tmp_path, "bert"), "{prompt}", "bf16", 0)
    ids = model.codec.scored_ids("the food", " was good")
    whole, cut = model.read([Branch(ids, 1), Branch(ids[1:], 1)])
    assert whole.item() == pytest.approx(cut.item(), abs=1e-5) and whole.dtype == torch.float32


def test_a_classifier_can_be_the_backbone(tmp_path):
    model = RewardModel.new(save_model(tmp_path, "bert", labels="no+yes"), "{prompt}", "fp32", 0)
    assert model.head.out_features == model.classifier.config.num_labels == 1


@pytest.mark.slow
def test_a_run_tunes_a_policy_to_an_encoder(project):
    project.set(reward__model=str(save_encoder(project.folder / "encoder", "roberta")))
    assert project("validate").status == 0
    folder = project.stages()["train-reward"]["uri"]
    project.write("rows.jsonl", [{"prompt": "the food", "response": " was good"}])
    [row] = trimtab("score", folder, project.folder / "rows.jsonl").lines
    assert [row["score"]] == pytest.approx(plain_scores(folder, ["the food was good"]), abs=1e-4)


def test_a_chat_models_answer_does_not_run_into_its_plain_prompt(models):
    batch = Completions(["the food", "the food", ""], ["good", " good", "good"])
    assert batch.texts("{prompt}", as_chat=True) == ["the food\n\ngood", "the food good", "good"]
    codec = Codec.load(models(), as_chat=True)
    assert codec.scored_ids("the food", "good") == codec.ids("the food\n\ngood")

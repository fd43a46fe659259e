"""The served model takes texts, messages and OpenAI-style requests, in Python and over HTTP."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import mlflow
import pandas as pd
import pytest
import requests
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

from tests import servers
from tests.project import pairs
from trimtab.config.core import Generation
from trimtab.errors import InputError
from trimtab.models.policy_files import base_policy, save_policy
from trimtab.registry.client import POLICY
from trimtab.serving import package
from trimtab.store.artifacts import Manifest, Store
from trimtab.tuned import TunedModel

SEED = {"seed": 3}
TURN = [{"role": "user", "content": "the food"}]
DIALOGUE = [{"role": "system", "content": "we"}, *TURN]


def packaged(folder, model, tuned_on_chat):
    save_policy(base_policy(model, "{prompt}", Generation(max_new_tokens=8), "fp32"), folder / "saved")
    policy = Store(str(folder / "store")).publish(folder / "saved", Manifest("tune-policy", "key"))
    package(policy.fetch(folder), folder / "model", tuned_on_chat)
    return folder / "model"


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds the model's copy of the code to it


@pytest.fixture(scope="module")
def chat_folder(tmp_path_factory, models):
    return packaged(tmp_path_factory.mktemp("chat"), models("llama", "chat"), tuned_on_chat=True)


@pytest.fixture
def chat(chat_folder):
    return mlflow.pyfunc.load_model(str(chat_folder))


@pytest.fixture(scope="module")
def wanted(chat_folder):
    model = TunedModel.load(chat_folder / POLICY)
    return lambda *prompts, **options: model.generate(list(prompts), **SEED | options)


def test_texts_and_messages_reach_a_chat_model_as_turns(chat, wanted):
    assert len({*wanted("the food", temperature=0), *wanted(TURN, temperature=0)}) == 2
    for given in ("the food", ["the food"], pd.DataFrame({"text": ["the food"]}), {"prompt": "the food"}, TURN[0]):
        assert chat.predict(given, SEED) == wanted(TURN), given
    for given in (DIALOGUE, [DIALOGUE], [{"messages": DIALOGUE}], pd.DataFrame(DIALOGUE)):
        assert chat.predict(given, SEED) == wanted(DIALOGUE), given
    assert chat.predict([TURN, DIALOGUE, "the food"], SEED) == wanted(TURN, DIALOGUE, TURN)
    assert chat.predict([]) == []


def test_a_text_is_read_as_messages_only_on_request(chat, wanted):
    text, greedy = json.dumps(DIALOGUE), {"temperature": 0}
    assert chat.predict([text], greedy | {"chat": True}) == wanted(DIALOGUE, **greedy)
    assert chat.predict([text], greedy) == wanted([{"role": "user", "content": text}], **greedy)
    assert chat.predict(["the food"], greedy | {"as_user_turn": False}) == wanted("the food", **greedy)


def test_generate_takes_one_conversation(chat, wanted):
    assert chat.get_raw_model().generate(DIALOGUE, **SEED) == wanted(DIALOGUE)


def test_a_request_with_messages_gets_a_chat_completion(chat, wanted):
    parts = [DIALOGUE[0], {"role": "user", "content": [{"type": "text", "text": "the food"}]}]
    request = {"model": "any", "messages": parts, "max_tokens": 5, "n": 1, "top_p": 1, "stream": False, **SEED}
    answer, texts = chat.predict(request), wanted(DIALOGUE, max_new_tokens=5)
    assert [choice["message"] for choice in answer["choices"]] == [{"role": "assistant", "content": t} for t in texts]
    assert [choice["finish_reason"] for choice in answer["choices"]] == ["length"]
    prompt_tokens = len(chat.get_raw_model().policy.codec.encode(DIALOGUE))
    assert answer["usage"] == {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": 5,
        "total_tokens": prompt_tokens + 5,
    }


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ([3], "must be text"),
        ({"messages": []}, "no messages"),
        ({"messages": [{"role": "user"}]}, "a role and text"),
        ({"messages": TURN, "stream": True}, "does not take stream"),
        ({"messages": TURN, "n": 2}, "trimtab export"),
        ({"messages": TURN, "max_tokens": "5"}, "whole number"),
        ({"messages": TURN, "max_tokens": 10**9}, "reads only"),
    ],
)
def test_a_bad_request_is_explained(chat, given, words):
    with pytest.raises(InputError, match=words):
        chat.predict(given)


def test_a_model_with_the_first_releases_signature_takes_its_old_calls(chat, wanted):
    params = [spec for spec in chat.metadata.signature.params if spec.name != "as_user_turn"]
    text = Schema([ColSpec("string")])
    chat.metadata.signature = ModelSignature(text, text, mlflow.types.ParamSchema(params))
    assert chat.predict(["the food", "we"], SEED) == wanted("the food", "we")
    assert chat.predict([json.dumps(DIALOGUE)], SEED | {"chat": True}) == wanted(DIALOGUE)


def test_a_plain_model_continues_texts_and_is_not_served_once_damaged(tmp_path, models):
    folder = packaged(tmp_path, models(), tuned_on_chat=False)
    served, [text] = (
        mlflow.pyfunc.load_model(str(folder)),
        TunedModel.load(folder / POLICY).generate("the food", **SEED),
    )
    assert served.predict("the food", SEED) == served.predict(TURN, SEED) == [text]
    assert served.predict({"model": "any", "prompt": "the food", **SEED}) == [text]
    with pytest.raises(InputError, match="no chat template"):
        served.predict(DIALOGUE)

    weights = folder / POLICY / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8] + b"\x01" * 8)
    with pytest.raises(InputError, match=r"damaged: model\.safetensors"):
        mlflow.pyfunc.load_model(str(folder))


def test_a_model_that_was_tuned_on_chat_is_registered_to_read_texts_as_turns(project, models, monkeypatch):
    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in pairs(60)]
    project.scored_by(model=str(models("llama", "chat")), data__prompts=project.write("chat.jsonl", rows))
    project.set(policy__steps=1, promote={"max_kl": 0, "samples": 8}).run()
    monkeypatch.chdir(models())  # any other folder
    monkeypatch.setenv("MLFLOW_TRACKING_URI", project.config["tracking_uri"])
    served = mlflow.pyfunc.load_model(f"models:/{project.config['name']}/1")
    assert served.predict("the food", SEED) == served.get_raw_model().generate(TURN, **SEED)


@pytest.mark.slow
def test_mlflow_models_serve_takes_every_form(chat_folder, wanted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    port = servers.free_port()
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", chat_folder, "--env-manager", "local"]
    with servers.Server(tmp_path, port, [*command, "-h", "127.0.0.1", "-p", port], "/ping", PYTHONPATH="") as server:

        def post(body):
            return requests.post(f"{server.url}/invocations", json=body, timeout=120)

        for body, prompts in [
            ({"inputs": "the food"}, [TURN]),
            ({"inputs": ["the food", "the food"]}, [TURN, TURN]),
            ({"instances": ["the food"]}, [TURN]),
            ({"dataframe_split": {"columns": ["text"], "data": [["the food"]]}}, [TURN]),
            ({"dataframe_records": [{"prompt": "the food"}]}, [TURN]),
            ({"inputs": DIALOGUE}, [DIALOGUE]),
            ({"instances": DIALOGUE}, [DIALOGUE]),
            ({"inputs": [DIALOGUE, DIALOGUE]}, [DIALOGUE, DIALOGUE]),
            ({"inputs": [{"messages": TURN}, {"messages": DIALOGUE}]}, [TURN, DIALOGUE]),
        ]:
            assert post(body | {"params": SEED}).json() == {"predictions": wanted(*prompts)}, body

        lengths = range(1, 9)
        bodies = [{"model": "any", "messages": DIALOGUE, "temperature": 1, "max_tokens": n, **SEED} for n in lengths]
        with ThreadPoolExecutor(8) as clients:
            texts = [answer.json()["choices"][0]["message"]["content"] for answer in clients.map(post, bodies)]
        assert texts == [wanted(DIALOGUE, max_new_tokens=n)[0] for n in lengths]

        refusal = post({"messages": TURN, "stream": True})
        assert refusal.status_code == 400 and "does not take stream" in refusal.text and "Traceback" not in refusal.text

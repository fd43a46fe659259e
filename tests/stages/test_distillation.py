"""Distillation through the whole pipeline, from a model and from a server."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import trimtab
from tests.project import VOWELS, pairs


@pytest.fixture
def teacher(models):
    """Its preferences are strong, so there is much to learn."""
    return models("llama", initializer_range=0.3)


def taught_by(project, teacher, steps=12):
    prompts = project.write("prompts.jsonl", [{"prompt": row["prompt"]} for row in pairs(300)])
    policy = {"method": "distill", "teacher": teacher, "steps": steps, "learning_rate": 0.01}
    return project.set(data={"prompts": prompts}, reward={}, policy=policy, evaluate__samples=64, monitor__checks=0)


@contextmanager
def serving(folder, has_logprobs=True):
    """Follows vLLM's completions API."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    class Handler(BaseHTTPRequestHandler):
        @torch.no_grad()
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompt = body["prompt"]
            ids = tokenizer.encode(prompt, add_special_tokens=False) if isinstance(prompt, str) else prompt
            logp = model(torch.tensor([ids])).logits[0].log_softmax(1)
            written = [int(logp[-1].argmax())]
            choice = {"text": tokenizer.decode(written), "token_ids": written, "finish_reason": "length"}
            if has_logprobs and "prompt_logprobs" in body:
                places = [{str(id_): {"logprob": logp[n, id_].item()}} for n, id_ in enumerate(ids[1:])]
                choice["prompt_logprobs"] = [None, *places]
            self.send_response(200 if self.path == "/v1/completions" else 404)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_a_student_nears_its_teacher_and_is_promoted_for_that(project, teacher):
    suite = {"prompts": "prompts.jsonl", "scorer": VOWELS, "max_drop": 1}
    result = (
        taught_by(project, str(teacher), 30).set(promote={"samples": 128}, evaluate__suites={"vowels": suite}).run()
    )
    evaluation, gate = (result["stages"][stage]["metrics"] for stage in ("evaluate", "promote"))
    assert list(result["stages"]) == ["tokenize", "tune-policy", "evaluate", "promote"]
    assert 0 < evaluation["teacher_kl"] < evaluation["teacher_kl_base"] and result["learned"]
    assert gate["promoted"] and gate["champion_score"] == pytest.approx(-evaluation["teacher_kl_base"], rel=0.2)
    assert 0 < evaluation["teacher/suite/vowels"] < 1 and evaluation["teacher/length"] > 1
    assert Path(result["report"]).read_text().count("<th>Teacher</th>") == 3


def test_a_server_gives_what_the_model_itself_does(project, teacher):
    local = taught_by(project, str(teacher), 1).stages()["evaluate"]["metrics"]
    with serving(teacher) as url:
        served = taught_by(project, url, 2).stages()["evaluate"]["metrics"]
    assert served["teacher_kl_base"] == pytest.approx(local["teacher_kl_base"], abs=1e-4)
    assert served["kl"] > 0 and served["teacher/length"] == 1


def test_a_teacher_with_other_tokens_is_refused_before_training(project, models, teacher):
    other = models("llama", "other")
    assert len(AutoTokenizer.from_pretrained(other)) == len(AutoTokenizer.from_pretrained(teacher))
    taught_by(project, str(other))("run").refused("another tokenizer", "data.demonstrations")
    assert not (project.folder / "trimtab-store/tokenize").exists()
    with serving(other) as url:
        taught_by(project, {"llm": url, "model": "any"})("validate").refused("another tokenizer")
        project("validate", "--set", "generation.temperature=0.5").refused("temperature 1")
    with serving(teacher, has_logprobs=False) as url:
        taught_by(project, url)("validate").refused("prompt_logprobs", "vLLM")
    project.set(policy={"method": "distill"})("validate").refused("policy.teacher is required")


def test_the_python_api_takes_a_teacher(models, teacher):
    losses = []

    def watch(event):
        losses.extend([event.values["loss"]] if isinstance(event, trimtab.Metrics) else [])

    how = {"method": "distill", "teacher": str(teacher), "steps": 12, "learning_rate": 0.01, "subscribers": [watch]}
    trimtab.tune(models(), "the food", generation={"max_new_tokens": 2}, **how)
    assert losses[-1] < 0.8 * losses[0]

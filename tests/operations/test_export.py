"""`trimtab export` writes a folder that plain transformers takes for the evaluated model."""

import json

import boto3
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.project import pairs
from trimtab import load
from trimtab.operations import export

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTION = [{"role": "user", "content": "the food"}]


@pytest.mark.slow
def test_a_model_that_was_given_a_template_is_exported_whole_and_stops_at_its_end_of_turn(project, bucket, monkeypatch):
    rows = [{"prompt": f"{n} {row['prompt']}", "completion": "good"} for n, row in enumerate(pairs(80))]
    data = {"demonstrations": project.write("shown.jsonl", rows), "chat_template": CHATML}
    project.set(data=data, policy={}, reward={}, sft={"learning_rate": 0.01, "epochs": 5}, monitor__checks=0)
    served = project.folder / "served"
    project("export", served).refused("not in the registry")
    result = project.set(promote={"samples": 16}, generation__stop=["zz"], evaluate__skip_health=["unfinished"]).run()

    exported = project("export", served, "--json")
    assert exported.json["version"] == result["champion"] == 1 and '["zz"]' in exported.err
    assert [path.name for path in served.iterdir() if path.name[0] in "._" or "trimtab" in path.name] == [export.RECORD]
    tokenizer, model = AutoTokenizer.from_pretrained(served), AutoModelForCausalLM.from_pretrained(served)
    assert tokenizer.eos_token == "<|im_end|>" and model.config.eos_token_id == tokenizer.eos_token_id
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**prompt, do_sample=False)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(written) == "good<|im_end|>"
    torch.testing.assert_close(model.state_dict(), load(result["stages"]["sft"]["uri"]).model.state_dict())

    card = (served / "README.md").read_text()
    pins = json.loads((project.folder / f"trimtab-store/runs/{result['execution']}/plan.json").read_text())["pins"]
    assert pins[f"data {project.folder / 'shown.jsonl'}"]["digest"] in card and "It beats the base model" in card
    assert result["run_id"] in card and str(project.folder.parent) not in card

    assert project("export", served, "--version", 1).status == 0, "an earlier export is replaced"
    (served / "notes.txt").write_text("mine")
    project("export", served).refused("notes.txt")
    files = project("export", f"{bucket}/served/", "--json").json["files"]
    listed = boto3.Session().client("s3").list_objects_v2(Bucket=bucket.removeprefix("s3://"))["Contents"]
    assert {each["Key"] for each in listed} == {f"served/{name}" for name in (*files, export.RECORD)}

    save = export._save
    faults = {
        "other tokens": ("chat_template.jinja", lambda old: old.replace(b"assistant", b"bot")),
        "other end tokens": ("generation_config.json", lambda old: json.dumps({"eos_token_id": [0]}).encode()),
        "its output differs": ("config.json", lambda old: old.replace(b"gelu_new", b"tanh")),
    }
    for words, (name, spoil) in faults.items():

        def save_badly(policy, folder, name=name, spoil=spoil):
            save(policy, folder)
            (folder / name).write_bytes(spoil((folder / name).read_bytes()))

        monkeypatch.setattr(export, "_save", save_badly)
        failed = project("export", project.folder / "never")
        assert failed.status == 1 and words in failed.err and not (project.folder / "never").exists()

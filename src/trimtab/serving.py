"""A policy as an MLflow model. It carries trimtab's code, so that it samples exactly as it was evaluated."""

import secrets
import threading
import warnings
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mlflow import MlflowException
from mlflow.models import ModelSignature
from mlflow.pyfunc import save_model
from mlflow.types import ParamSchema, ParamSpec

from trimtab.data.adapter_folders import is_adapter
from trimtab.data.content import Content
from trimtab.errors import InputError
from trimtab.registry.client import damage_in
from trimtab.sampling.answering import answering
from trimtab.sampling.sampler import Samples
from trimtab.serving_formats import as_plain, chat_completion, from_json_text, options_in, read_prompts
from trimtab.training.randomness import generator
from trimtab.tuned import TunedModel

REQUIREMENTS = ("mlflow", "torch", "transformers", "accelerate", "safetensors", "jinja2")
ADAPTER_REQUIREMENTS = ("peft", "pydantic", "boto3", "huggingface_hub")  # to fetch its base, and merge into it
UNSET = -1  # MLflow gives every parameter a default, and none may be null


class BadRequest(InputError, MlflowException):
    """MLflow's server answers its own errors with status 400 and their words, and any other with a traceback."""


class _Served:
    def __init__(self, folder: Path) -> None:
        if damage := damage_in(folder):
            raise InputError(f"The model in {folder} is damaged: {damage}. Download it again, or roll back.")
        self.model = TunedModel.load(folder)
        self.codecs = {as_chat: replace(self.model.policy.codec, as_chat=as_chat) for as_chat in (False, True)}
        self.lock = threading.Lock()  # MLflow's server calls from several threads, and a call sets the sampling

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> list[str] | dict[str, Any]:
        """Return one response for each prompt, or a chat completion for a request with `messages`."""
        try:
            return self._predict(as_plain(data), params or {})
        except InputError as error:
            raise BadRequest.invalid_parameter_value(str(error)) from None

    def get_raw_model(self) -> TunedModel:
        return self.model

    def _predict(self, data: Any, params: dict[str, Any]) -> list[str] | dict[str, Any]:
        options = {name: value for name, value in params.items() if value not in (UNSET, None)}
        is_json = options.pop("chat", False)
        prompts = [self._as_tuned(from_json_text(prompt) if is_json else prompt) for prompt in read_prompts(data)]
        request = data if isinstance(data, dict) else {}
        options |= options_in(request)
        if "messages" not in request:
            return self._sample(prompts, **options).texts if prompts else []
        if not prompts:
            raise InputError("The request has no messages.")
        return chat_completion(self._sample(prompts, **options), str(request.get("model") or "trimtab"))

    def _as_tuned(self, prompt: Content) -> Content:
        """Take a lone turn's text out, for a model that has no chat template."""
        if isinstance(prompt, str) or self.model.tokenizer.chat_template:
            return prompt
        return prompt[0]["content"] if [message["role"] for message in prompt] == ["user"] else prompt

    def _sample(
        self,
        prompts: list[Content],
        seed: int | None = None,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        beta: float | None = None,
        as_user_turn: bool = False,
    ) -> Samples:
        policy, rng = self.model.policy, generator("generate", secrets.randbits(63) if seed is None else seed)
        with self.lock, answering(policy, rng, max_new_tokens, temperature, beta) as answer:
            tuned, policy.codec = policy.codec, self.codecs[as_user_turn]
            try:
                return answer([policy.codec.prompt(prompt) for prompt in prompts])
            finally:
                policy.codec = tuned


def _load_pyfunc(path: str) -> _Served:
    """MLflow calls this by name."""
    return _Served(Path(path))


def package(policy: Path, destination: Path, tuned_on_chat: bool = False) -> None:
    """Write the policy as an MLflow model. It declares no input schema, since none admits both texts and messages."""
    named = destination.with_name("policy")  # MLflow keeps the folder's name
    named.symlink_to(policy, target_is_directory=True)
    kinds = {"seed": "long", "max_new_tokens": "long", "temperature": "double", "beta": "double"}
    params = [ParamSpec(name, kind, UNSET if kind == "long" else float(UNSET)) for name, kind in kinds.items()]
    params += [ParamSpec("chat", "boolean", False), ParamSpec("as_user_turn", "boolean", tuned_on_chat)]
    requirements = REQUIREMENTS + (ADAPTER_REQUIREMENTS if is_adapter(policy) else ())
    warnings.filterwarnings("ignore", ".*input example")  # MLflow would load the model once more to try it
    try:
        save_model(
            str(destination),
            loader_module=__name__,
            data_path=str(named),
            code_paths=[str(Path(__file__).parent)],
            signature=ModelSignature(params=ParamSchema(params)),
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in requirements],
        )
    finally:
        named.unlink()

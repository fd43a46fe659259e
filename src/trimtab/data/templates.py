"""Give a chat template messages in the form that it wants, and find what a model writes in its turn.

Templates differ, and declare nothing. So each trait is found by rendering a short dialogue.
"""

import json
import re
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from trimtab.data.content import (
    END_THINK,
    PROBE,
    REASONING_KEYS,
    THINK,
    Message,
    Messages,
    as_message,
    calling,
    reasoning_of,
    standard,
    without_reasoning,
)
from trimtab.errors import InputError

PROBE_TOOL = {"name": "tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
_ANSWERED = [*PROBE, as_message("Answer")]
_EMPTY_BLOCK = re.compile(rf"({THINK}\s*)?({END_THINK}\s*)?\Z")


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer

    def render(self, messages: Messages, add_generation_prompt: bool) -> str:
        """Apply the chat template, which writes its own special tokens."""
        if not self.tokenizer.chat_template:
            raise InputError(
                "the prompt is a list of chat messages, but the model has no chat template. "
                "Set data.chat_template, or use an instruction-tuned model or plain-text prompts."
            )
        return self._applied(list(map(self._as_wanted, standard(messages))), add_generation_prompt)

    def written(self, prompt: Messages, answer: Message, next_role: str | None = None) -> tuple[str, str]:
        """Return the text after which the model starts to write, and what it writes, with what ends its turn."""
        before, whole = self.render(prompt, True), self.render([*prompt, answer], False)
        text = whole[len(before) :] if whole.startswith(before) else self._as_generated(before, answer)
        next_role = "tool" if next_role == "tool" or (not next_role and "tool_calls" in answer) else "user"
        return before, text.removesuffix(self._dialogue_end) + self._next_tags[next_role]

    @cached_property
    def opened_reasoning(self) -> str:
        """The `<think>` that ends the generation prompt, with any line break after it. Empty if there is none."""
        return open_tag(self.render(PROBE, True)) if THINK in str(self.tokenizer.chat_template) else ""

    @cached_property
    def after_answer(self) -> dict[str, str]:
        """What follows an answer's text in a stored dialogue, by the role of the next turn. "" stands for none."""
        turns = {role: [{"role": role, "content": "Next"}] if role else [] for role in ("", "user", "tool", "system")}
        return {role: self._tried(_ANSWERED + turn).rpartition("Answer")[2] for role, turn in turns.items()}

    def _as_wanted(self, message: Message) -> Message:
        message = {key: value for key, value in message.items() if key != "weight"}
        if message["role"] == "assistant" and END_THINK in message["content"] and self._adds_own_block:
            message |= {"content": without_reasoning(message["content"]), "reasoning_content": reasoning_of(message)}
        if "reasoning_content" in message:
            reasoning = message.pop("reasoning_content")
            message[self._reasoning_key] = reasoning
        if "tool_calls" in message and self._wants_arguments_as_text:
            message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
        return message

    def _as_generated(self, before: str, answer: Message) -> str:
        """Return the answer as the model would write it, for a template that stores a dialogue differently.

        Mistral's moves the system message, and gpt-oss's drops earlier reasoning, so the answer is rendered alone here.
        DeepSeek-R1's opens the reasoning in its generation prompt, and cuts it from stored answers.
        """
        stored = self.render([*PROBE, answer], False)
        text = stored[len(commonprefix([self._before_answer, stored])) :]  # noqa: RUF071
        if before.rstrip().endswith(END_THINK):
            return without_reasoning(text)
        if not open_tag(before):
            return text
        if END_THINK not in text:
            text = (answer.get("reasoning_content") or answer["content"].rpartition(END_THINK)[0]) + END_THINK + text
        return text.lstrip().removeprefix(THINK).lstrip()

    @cached_property
    def _before_answer(self) -> str:
        """The probe up to where its stored answer starts, which is before any reasoning."""
        return commonprefix([_EMPTY_BLOCK.sub("", self.render(PROBE, True)), self.render(_ANSWERED, False)])  # noqa: RUF071

    @cached_property
    def _reasoning_key(self) -> str:
        """The field from which the template takes a message's reasoning."""
        probes = {key: [*PROBE, as_message("Answer") | {key: "Pondering"}] for key in REASONING_KEYS}
        return next((key for key, probe in probes.items() if "Pondering" in self._tried(probe)), REASONING_KEYS[0])

    @cached_property
    def _adds_own_block(self) -> bool:
        """Whether an answer that holds its reasoning in its text would come after an empty block."""
        stored = self._tried([*PROBE, as_message(f"{THINK}Pondering{END_THINK}Answer")])
        return stored.rpartition(PROBE[0]["content"])[2].count(END_THINK) > 1

    @cached_property
    def thinking_switch(self) -> str | None:
        """The template's argument that switches thinking on, if it is off."""
        prompt = self.render(PROBE, True)
        switches = [
            name for name in ("enable_thinking", "thinking") if self._tried(PROBE, True, **{name: True}) != prompt
        ]
        if prompt.rstrip().endswith(END_THINK):
            return [*switches, "enable_thinking"][0]
        reasoned = self.render([*PROBE, as_message("Answer") | {"reasoning_content": "Pondering"}], False)
        return switches[0] if switches and not (reasoned.startswith(prompt) or open_tag(prompt)) else None

    @cached_property
    def _wants_arguments_as_text(self) -> bool:
        """Whether a call's arguments are lost as an object, or printed in Python's notation, but not as JSON text."""
        arguments = {"key": "Argument"}
        [call] = calling("tool", arguments)["tool_calls"]
        question = PROBE[0] | {"tools": [{"type": "function", "function": PROBE_TOOL}]}
        as_object, as_text = (
            self._tried([question, as_message("") | {"tool_calls": [each]}])
            for each in (call, _with_text_arguments(call))
        )
        return "Argument" in as_text and ("Argument" not in as_object or str(arguments) in as_object)

    @cached_property
    def _next_tags(self) -> dict[str, str]:
        """The tag that opens the next turn, by its role, if the template ends an answer with nothing else."""
        last = self.after_answer[""]
        found = {role: self._special.match(self.after_answer[role].removeprefix(last)) for role in ("user", "tool")}
        tags = {role: match[0] for role, match in found.items() if match and not self._special.search(last)}
        return {role: tags.get(role, tags.get("user", "")) for role in found}

    @cached_property
    def _dialogue_end(self) -> str:
        """What follows the token that ends the last turn, and no other turn. Phi-3's template ends the text there."""
        last = self.after_answer[""]
        ends = list(self._special.finditer(last))
        return last[ends[0].end() :] if ends[1:] and not self.after_answer["user"].startswith(last.rstrip()) else ""

    @cached_property
    def _special(self) -> re.Pattern[str]:
        tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile(rf"\s*({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")

    def _tried(self, messages: Messages, add_generation_prompt: bool = False, **arguments: Any) -> str:
        """Return the text of a probe, or nothing if the template refuses it."""
        try:
            return self._applied(messages, add_generation_prompt, **arguments) if self.tokenizer.chat_template else ""
        except InputError:
            return ""

    def _applied(self, messages: Messages, add_generation_prompt: bool, **arguments: Any) -> str:
        turns = [{key: value for key, value in message.items() if key != "tools"} for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                turns,
                messages[0].get("tools"),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **arguments,
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"the model's chat template refuses these messages: {error}") from error


def open_tag(prompt: str) -> str:
    """Return the `<think>` that a rendered prompt ends in, with any space after it."""
    return prompt[prompt.rindex(THINK) :] if prompt.rstrip().endswith(THINK) else ""


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}

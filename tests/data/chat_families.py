"""The chat templates of current model families, written out from how they behave, with a tokenizer for each."""

import re
from functools import cache
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from trimtab.data.codec import Codec


class Family(NamedTuple):
    template: str
    end: str  # the tokenizer's end token
    has_tools: bool = True
    reasoning: str | None = None  # the field that it takes reasoning from
    text_arguments: bool = False
    next_tags: tuple[str, str] = ("", "")  # what ends an answer and a call, if the template writes nothing there


_LAST_QUESTION = (
    "{% set last = namespace(question=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}"
)


def _qwen(thinking="", call="{{ call.function | tojson }}", opening=""):
    return (
        _LAST_QUESTION + "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
        "{% for m in messages %}{% if m.role == 'tool' %}"
        "<|im_start|>user\n<tool_response>\n{{ m.content }}\n</tool_response>"
        "{% else %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.index0 > last.question %}"
        + thinking
        + "{% endif %}{{ m.content }}{% for call in m.tool_calls %}<tool_call>\n"
        + call
        + "{{ '\n' }}</tool_call>{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


def _deepseek(opening=""):
    return (
        "{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}"
        "{% elif m.role == 'user' %}<|User|>{{ m.content }}"
        "{% elif m.role == 'tool' %}<|tool_output_begin|>{{ m.content }}<|tool_output_end|>"
        "{% else %}{% if loop.previtem.role != 'tool' %}<|Assistant|>{% endif %}{{ m.content.split('</think>')[-1] }}"
        "{% for call in m.tool_calls %}"
        "{{ '<|tool_call_begin|>' + call.type + '<|tool_sep|>' + call.function.name + '\n' + call.function.arguments }}"
        "<|tool_call_end|>{% endfor %}<|end_of_sentence|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|Assistant|>" + opening + "{% endif %}"
    )


_THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
FAMILIES = {
    "Qwen2.5": Family(_qwen(), "<|im_end|>"),
    "Qwen3": Family(
        _qwen(
            "{% if loop.last or m.reasoning_content %}" + _THINK + "{% endif %}",
            opening="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
        ),
        "<|im_end|>",
        reasoning="reasoning_content",
    ),
    "Qwen3.5": Family(
        _qwen(
            _THINK,
            "<function={{ call.function.name }}>{% for name, value in call.function.arguments | items %}"
            "<parameter={{ name }}>{{ value }}</parameter>{% endfor %}</function>",
            "<think>\n",
        ),
        "<|im_end|>",
        reasoning="reasoning_content",
    ),
    "Llama 3.1": Family(
        "<|begin_of_text|>{{ tools | tojson if tools }}{% for m in messages %}"
        "<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>\n\n"
        "{% for call in m.tool_calls %}"
        '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
        "{% else %}{{ m.content | trim }}{% endfor %}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
        "<|eot_id|>",
    ),
    "Gemma 3": Family(
        "{% for m in messages if m.role != 'system' %}{% if (m.role == 'user') != (loop.index0 is even) %}"
        "{{ raise_exception('The roles must alternate.') }}{% endif %}"
        "<start_of_turn>{{ 'user' if m.role == 'user' else 'model' }}\n"
        "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
        "<eos>",
        has_tools=False,
    ),
    "Mistral Nemo": Family(
        _LAST_QUESTION + "{% for m in messages %}{% if m.role == 'user' %}"
        "{% if tools and loop.index0 == last.question %}"
        "[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
        "[INST]{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
        "{% elif m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}</s>"
        "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}{% endfor %}",
        "</s>",
    ),
    "DeepSeek-V3": Family(_deepseek(), "<|end_of_sentence|>", text_arguments=True),
    "GLM-4.5": Family(
        _LAST_QUESTION + "{% if tools %}<|system|>\n{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.role == 'tool' %}{{ '<|observation|>' if loop.previtem.role != 'tool' }}\n{{ m.content }}"
        "{% else %}<|{{ m.role }}|>\n{% if m.role == 'assistant' %}"
        "<think>{{ m.reasoning_content if loop.index0 > last.question }}</think>{% endif %}{{ m.content }}"
        "{% for call in m.tool_calls %}<tool_call>{{ call.function.name }}"
        "{% for name, value in call.function.arguments.items() %}<arg_key>{{ name }}</arg_key>"
        "<arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>{% endfor %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}",
        "<|endoftext|>",
        reasoning="reasoning_content",
        next_tags=("<|user|>", "<|observation|>"),
    ),
    "gpt-oss": Family(
        "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
        "{% set answers = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}"
        "{% set is_last = loop.last and not add_generation_prompt %}"
        "{% if m.thinking and (not answers | list if m.tool_calls else is_last) %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ call.name }}"
        "<|channel|>commentary json<|message|>{{ call.arguments | tojson }}<|call|>"
        "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
        "{{ '<|return|>' if is_last else '<|end|>' }}"
        "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        "<|return|>",
        reasoning="thinking",
    ),
    "Phi-4-mini": Family(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt else eos_token }}",
        "<|endoftext|>",
        has_tools=False,
    ),
}
DEEPSEEK_R1 = Family(_deepseek("<think>\n"), "<|end_of_sentence|>")
# It keeps all of a dialogue, and rewrites nothing.
VERBATIM = Family(
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant:{% endif %}",
    "<|end|>",
)


@cache
def codec_of(family, before=""):
    """Each byte is a token, and so is each of the family's tags. `before` is put in front of the template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: id_ for id_, character in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=family.end)
    tags = re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?[A-Z_]+\]", family.template)
    tokenizer.add_tokens(sorted({*tags, "<|system|>", "<|user|>"}), special_tokens=True)
    tokenizer.chat_template = before + family.template
    return Codec(tokenizer, 100_000)

"""Every known layout of a row, declared once. A row has the first layout in its list that fits its columns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trimtab.config.data import WinnerValues

# The roles that each form of row needs, beside its prompt.
FORMS = {
    "pair": ("chosen", "rejected"),
    "winner": ("first", "second", "winner"),
    "two ratings": ("first", "second", "first_rating", "second_rating"),
    "best": ("responses", "best"),
    "ratings": ("responses", "ratings"),
    "ranks": ("responses", "ranks"),
    "ranking": ("responses", "ranking"),
    "rated": ("response", "reward"),
    "response": ("response",),
    "text": ("text",),
    "dialogue": ("prompt",),
    "prompt": ("prompt",),
}

# The columns that finish a prompt, by the prompt's own column. One called `prompt` is taken to be whole.
CONTEXT_BESIDE = {"instruction": ("input", "context"), "question": ("context",), "query": ("context",)}
DIALOGUE_COLUMNS = ("messages", "conversations", "conversation")


@dataclass(frozen=True, eq=False)
class Layout:
    name: str
    form: str
    # Its own names, by role; `|` parts alternatives. A row needs all of these, and other roles have their usual names.
    columns: Mapping[str, str] = field(default_factory=dict)
    winner_values: WinnerValues | None = None
    is_instruction: bool = False  # its plain text becomes turns for a chat model, and lines for any other
    lists_turns: bool = False  # each cell is a list, with one text for each turn

    def names(self, role: str) -> tuple[str, ...]:
        return tuple(self.columns[role].split("|")) if role in self.columns else ()


_INDEX = WinnerValues(first=[0], second=[1], tie=[-1])
_SIGNED = WinnerValues(first=[-3, -2, -1], second=[1, 2, 3], tie=[0, -100])  # -100: neither response is valid
_FIRST_WON = WinnerValues(first=[1], second=[0])
_FROM_ZERO = {"first": "response_0", "second": "response_1"}

TRANSCRIPTS = "Human and Assistant transcripts (hh-rlhf)"  # pairs that are known by their text, and not their columns

COMPARISONS = (
    Layout("pairs", "pair"),
    Layout("ms-swift", "pair", {"chosen": "response|messages", "rejected": "rejected_response|rejected_messages"}),
    Layout("Stack Exchange pairs", "pair", {"chosen": "response_j", "rejected": "response_k"}),
    Layout("one rated response a row", "rated"),
    Layout("HelpSteer", "rated", {"response": "response", "reward": "helpfulness"}),
    Layout("UltraFeedback", "ratings", {"responses": "completions.response", "ratings": "completions.overall_score"}),
    Layout("Stack Exchange answers", "ratings", {"responses": "answers.text", "ratings": "answers.pm_score"}),
    Layout("Nectar", "ranks", {"responses": "answers.answer", "ranks": "answers.rank"}),
    Layout(
        "summarize_from_feedback",
        "best",
        {
            "prompt": "info.title|info.post|info.article",
            "context": "info.post|info.article",
            "responses": "summaries.text",
            "best": "choice",
        },
    ),
    Layout("lm-human-preferences", "best", {"responses": "sample0"}),
    Layout("best of k", "best"),
    Layout("numbered samples with ratings", "ratings", {"responses": "sample0"}),
    Layout("responses with ratings", "ratings"),
    Layout("numbered samples with ranks", "ranks", {"responses": "sample0"}),
    Layout("responses with ranks", "ranks"),
    Layout("numbered samples with a ranking", "ranking", {"responses": "sample0"}),
    Layout("responses with a ranking", "ranking"),
    Layout("Label Studio", "winner", {"winner": "annotations.result"}),
    Layout("PKU-SafeRLHF", "winner", _FROM_ZERO | {"winner": "better_response_id"}, _INDEX),
    Layout("PKU-SafeRLHF, by safety", "winner", _FROM_ZERO | {"winner": "safer_response_id"}, _INDEX),
    Layout(
        "SHP",
        "winner",
        {"prompt": "history", "first": "human_ref_a", "second": "human_ref_b", "winner": "labels"},
        _FIRST_WON,
    ),
    Layout("two responses and a winner", "winner"),
    Layout("two responses and a winner", "winner", _FROM_ZERO),
    Layout(
        "HelpSteer2 preferences",
        "winner",
        {"first": "response_1", "second": "response_2", "winner": "preference_strength"},
        _SIGNED,
    ),
    Layout(
        "HelpSteer3",
        "winner",
        {"prompt": "context", "first": "response1", "second": "response2", "winner": "overall_preference"},
        _SIGNED,
    ),
    Layout("Chatbot Arena", "winner", {"first": "conversation_a", "second": "conversation_b"}),
    Layout(
        "Chatbot Arena 55k",
        "two ratings",
        {"first_rating": "winner_model_a", "second_rating": "winner_model_b"},
        lists_turns=True,
    ),
    Layout(
        "WebGPT",
        "two ratings",
        {
            "prompt": "question.full_text",
            "first": "answer_0",
            "second": "answer_1",
            "first_rating": "score_0",
            "second_rating": "score_1",
        },
    ),
    Layout("two rated responses", "two ratings"),
)

_COMPLETIONS = Layout("prompt and response", "response")
_TEXTS = Layout("texts", "text")
_DIALOGUES = Layout("dialogues", "dialogue", {"prompt": "messages|conversations"})
_ALPACA = Layout("Alpaca", "response", {"prompt": "instruction", "response": "output"}, is_instruction=True)
_DOLLY = Layout("Dolly", "response", {"prompt": "instruction", "response": "response"}, is_instruction=True)
_ANSWERS = Layout(
    "question and answer",
    "response",
    {"prompt": "prompt|query|question|problem|input", "response": "solution|answer|output"},
    is_instruction=True,
)
_OTHER_DIALOGUES = (Layout("dialogues", "dialogue"), Layout("dialogues", "dialogue", {"prompt": "conversation"}))

DEMONSTRATIONS = (_DIALOGUES, _ALPACA, _DOLLY, _COMPLETIONS, _ANSWERS, _TEXTS, *_OTHER_DIALOGUES)
EXCHANGES = (_COMPLETIONS, _TEXTS, _DIALOGUES, _ALPACA, _ANSWERS, *_OTHER_DIALOGUES)  # feedback, texts, rows to score

PROMPTS = (
    Layout("verl", "prompt", {"prompt": "prompt", "ground_truth": "reward_model.ground_truth"}),
    Layout("prompts", "prompt"),
    Layout("texts as prompts", "prompt", {"prompt": "text"}),
    Layout("prompts", "prompt", {"prompt": "problem|conversation"}),
)

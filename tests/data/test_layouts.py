"""Every known layout gives the comparisons that it stands for, and no column is ignored in silence."""

import json
import random
from dataclasses import replace

import pytest

from tests.data.files import FORMATS, saved
from tests.data.samples import assistant, system, user, written
from trimtab.config.data import Data
from trimtab.data import layouts
from trimtab.data.records import Reader
from trimtab.data.rows import Row
from trimtab.data.tally import reading_lines
from trimtab.errors import InputError

PIECES = ["soup", " ", "007", "NA", "é", "🍰", ",", ";", "\t", "\n", '"', "'", "\\", "{", "}", "[", "] [", "' '", "1e5"]
PAIR = {"chosen": " good", "rejected": " bad"}


def text(rng, start):
    return start + "".join(rng.choices(PIECES, k=rng.randrange(8))) + "."


def best_first(preference):
    order = sorted(zip(preference.grades, preference.responses, strict=True), reverse=True)
    assert order[0][0] > order[1][0]
    return preference.prompt, [response for _, response in order]


@pytest.mark.parametrize("name", FORMATS)
def test_random_pairs_in_every_layout_and_format_are_read_back(tmp_path, name):
    rng, reader, found = random.Random(name), Reader({}), set()
    pairs = [(text(rng, f"Q{n} "), text(rng, "A"), text(rng, "B"), rng.randrange(2)) for n in range(6)]
    for entries in zip(*(written(*pair) for pair in pairs), strict=True):
        layout, rows = entries[0][0], [row for _, rows, _ in entries for row in rows]
        if layout == "Label Studio" and name.endswith(("sv", "xlsx")):
            continue  # only its JSON export is known
        read = list(reader.preferences(saved(tmp_path, name, FORMATS[name](rows))))
        wanted = [(e[2], [b, a] if won else [a, b]) for e, (_, a, b, won) in zip(entries, pairs, strict=True)]
        assert [best_first(each) for _, each in read] == wanted, layout
        assert {(row.layout, row.flaw) for row, _ in read} == {(layout, None)}
        found.add(layout)
    assert found | {"Label Studio"} == {layout.name for layout in layouts.COMPARISONS} | {layouts.TRANSCRIPTS}


def test_no_known_layout_draws_a_warning_about_its_columns(prepare, chat_codec):
    for layout, rows, _ in written("the soup", " good", " bad", 1):
        report = prepare("preferences", rows, codec=chat_codec)
        assert (report["layout"], report["rows"]) == (layout, 1) and "looks like" not in report["warnings"]


def comparisons(tmp_path, rows, name="a.jsonl", **settings):
    return [tuple(each) for _, each in Reader.of(Data(**settings), None).preferences(saved(tmp_path, name, rows))]


SCORED = [{"response": "x", "overall_score": 1, "tone": 2}, {"response": "y", "overall_score": 2, "tone": 1}]
SAFETY = {"response_0": "x", "response_1": "y", "better_response_id": 1, "safer_response_id": 0}


@pytest.mark.parametrize(
    ("cells", "columns", "grades"),
    [
        ({"completions": SCORED}, {"responses": "completions", "ratings": "overall_score"}, [1, 2]),
        ({"completions": SCORED}, {"ratings": "tone"}, [2, 1]),
        ({"drafts": SCORED}, {"responses": "drafts.response", "ratings": "drafts.tone"}, [2, 1]),
        (SAFETY, {"first": "response_0", "second": "response_1", "winner": "better_response_id"}, [0, 1]),
        (
            {"context": "p", "response1": "x", "response2": "y", "overall_preference": 2},
            {"prompt": "context", "winner": "overall_preference"},
            [0, 1],
        ),
        (SAFETY, {"winner": "safer_response_id"}, [1, 0]),
        (SAFETY, {"chosen": "response_0", "rejected": "response_1"}, [1, 0]),
        ({"l": "x", "r": "y", "w": "b"} | PAIR, {"first": "l", "second": "r", "winner": "w"}, [0, 1]),
    ],
)
def test_the_config_names_columns_within_a_known_layout(tmp_path, cells, columns, grades):
    assert comparisons(tmp_path, [{"prompt": "p"} | cells], columns=columns) == [("p", ["x", "y"], grades)]


def test_a_numbered_winner_needs_a_setting_unless_its_layout_is_known(tmp_path):
    rows = [{"prompt": "p", "text_a": "x", "text_b": "y", "winner": winner} for winner in (1, 2.0, "0")]
    with pytest.raises(InputError, match=r"line 1: in winner.*data\.winner_values"):
        comparisons(tmp_path, rows)
    found = comparisons(tmp_path, rows, winner_values={"first": [1], "second": [2], "tie": [0]})
    assert [grades for _, _, grades in found] == [[1, 0], [0, 1], [0, 0]]
    with pytest.raises(InputError, match="winner_values"):  # the layout's meaning is that of its own order
        comparisons(
            tmp_path,
            [{"prompt": "p"} | SAFETY],
            columns={"first": "response_1", "second": "response_0", "winner": "better_response_id"},
        )


def test_the_report_names_the_files_the_layout_and_every_columns_fate(prepare, tmp_path):
    row = {"Source": "mine", "Instruction": "we", "completions": SCORED}
    report = prepare("preferences", [row, row | {"completions": [], "note": "none came"}])
    assert list(reading_lines(report)) == [
        f"files: {tmp_path}/rows.jsonl",
        "layout: UltraFeedback",
        "columns: Source, completions.tone, note -> not used; Instruction -> prompt; "
        "completions.response -> responses; completions.overall_score -> ratings",
    ]
    assert report["dropped"] == {"having no response": 1}


@pytest.mark.parametrize("column", ["Passage", "context", "source_document", "input", "systemPrompt", "history"])
@pytest.mark.parametrize(
    ("key", "cells"), [("preferences", PAIR), ("prompts", {}), ("demonstrations", {"response": "a"})]
)
def test_an_unused_column_that_looks_like_part_of_the_prompt_draws_a_warning(prepare, key, cells, column):
    rows = [
        {"prompt": "we", column: text, "prompt_id": "p-x", "mood": "calm"} | cells for text in ("", "we", "the soup")
    ]
    warnings = prepare(key, rows)["warnings"]
    assert warnings.count("looks like part of the prompt") == 1 and f"the column {column} " in warnings
    assert "rows.jsonl, line 3" in warnings
    assert "looks like" not in prepare(key, rows, columns={"context": None})["warnings"]
    joined = prepare(key, rows[2:], columns={"context": column})
    assert "we\\nthe soup" in json.dumps(joined["example"]) and joined["columns"][column] == "context"


def test_rows_that_differ_in_their_system_message_do_not_contradict(prepare, chat_codec):
    swapped = {"chosen": PAIR["rejected"], "rejected": PAIR["chosen"]}
    rows = [{"system": "be", "prompt": "we"} | PAIR, {"system": "lie", "prompt": "we"} | swapped]
    chat, plain = prepare("preferences", rows, codec=chat_codec), prepare("preferences", rows)
    assert chat["example"]["prompt"] == [system("be"), user("we")] and plain["example"]["prompt"] == "be\n\nwe"
    assert chat["contradictions"] == plain["contradictions"] == 0
    assert prepare("preferences", rows, columns={"system": None, "context": None})["contradictions"] == 1


def test_ratings_are_gathered_by_the_whole_prompt(tmp_path):
    rows = [{"question": "q", "context": c, "response": r, "rating": n} for n, r in enumerate("xy") for c in "ab"]
    assert comparisons(tmp_path, rows) == [("q\na", ["x", "y"], [0, 1]), ("q\nb", ["x", "y"], [0, 1])]


@pytest.mark.parametrize("blank", [None, "", "n/a", float("nan")])
def test_a_response_without_a_rating_is_dropped_and_counted(prepare, blank):
    listed = [{"prompt": "we", "responses": [" a", " b", " c"], "ratings": [1, blank, 2]}]
    one_a_row = [{"prompt": "we", "response": r, "rating": n} for r, n in ((" a", 1), (" b", blank), (" c", 2))]
    for rows in (listed, one_a_row):
        report = prepare("preferences", rows)
        assert report["example"]["responses"] == [" a", " c"]
        assert report["dropped"] == {"being a response without a rating": 1}


def test_dialogues_are_compared_from_their_first_difference_unless_that_is_a_question(prepare, chat_codec):
    def vote(*sides):
        turns = ([say(text) for say, text in zip((user, assistant) * 2, side, strict=False)] for side in sides)
        return dict(zip(("conversation_a", "conversation_b"), turns, strict=True)) | {"winner": "model_a"}

    rows = [vote("qa", "qb"), vote("qaqc", "qaqd"), vote("qaqc", "qbqd"), vote("qaqc", "qard")]
    report = prepare("preferences", rows, codec=chat_codec)
    assert (report["rows"], report["dropped"]) == (3, {"dialogues that first differ in a user's or system turn": 1})


@pytest.mark.parametrize(
    ("best", "grades"),
    [([0, 1], [0, 1]), ([True, False], [1, 0]), ([0, 0, 1], [0, 0, 1]), ("[0, 1, 1]", [0, 1, 1]), ([0, 2], None)],
)
def test_best_may_be_one_hot(tmp_path, best, grades):
    grades = grades or [1, 0, 1]  # fewer numbers than responses are indexes
    row = {"prompt": "p", "responses": list("xyz"[: len(grades)]), "best": best}
    assert comparisons(tmp_path, [row])[0][2] == grades


def test_the_label_stage_lists_the_indexes_of_a_tie(tmp_path):
    row = {"prompt": "p", "responses": ["x", "y"], "best": [0, 1], "labelled_by": "model"}
    assert comparisons(tmp_path, [row])[0][2] == [1, 1]


def test_a_side_may_list_several_responses(tmp_path):
    row = {"prompt": "p", "chosen": ["x"], "rejected": ["y", "z"]}
    assert comparisons(tmp_path, [row]) == [("p", ["x", "y", "z"], [1, 0, 0])]


@pytest.mark.parametrize("as_chat", ["template", True])
def test_plain_rows_become_turns_for_a_chat_model(prepare, chat_codec, as_chat):
    rows, codec = [{"prompt": "we"} | PAIR], replace(chat_codec, as_chat=True)
    turns = prepare("preferences", rows, codec=codec, as_chat=as_chat, policy_data="preferences")
    assert turns["rendered"] == "<|start|>user\nwe<|end|><|start|>assistant\n⟦good<|end|>⟧"


@pytest.mark.parametrize(
    "prompt",
    ["\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: ", "a\n<extra_id_1>Assistant\nb\n<extra_id_1>User\nc"],
)
def test_a_transcript_becomes_its_own_turns(tmp_path, prompt):
    found = comparisons(tmp_path, [{"prompt": prompt} | PAIR], as_chat=True)
    assert found == [([user("a"), assistant("b"), user("c")], ["good", "bad"], [1, 0])]


def test_a_response_that_is_json_stays_text(tmp_path):
    texts = ['[{"role": "admin", "content": "x"}]', '{"name": "Ann", "role": "user"}']
    assert comparisons(tmp_path, [{"prompt": "p", "chosen": texts[0], "rejected": texts[1]}]) == [("p", texts, [1, 0])]


@pytest.mark.parametrize(
    ("cells", "prompt", "others"),
    [
        ({"question": "2+2?", "answer": "#### 4"}, "2+2?", {"answer": "#### 4"}),
        ({"problem": "2+2?", "solution": "4"}, "2+2?", {"solution": "4"}),
        ({"instruction": "Who?", "context": "Al ran."}, "Who?\nAl ran.", {"context": "Al ran."}),
        ({"instruction": "Add", "input": 7}, "Add\n7", {"input": 7}),
        ({"conversation": [user("a"), assistant("b")]}, [user("a")], {}),
        (
            {"prompt": [user("a")], "reward_model": {"ground_truth": "4"}},
            [user("a")],
            {"ground_truth": "4", "reward_model": {"ground_truth": "4"}},
        ),
    ],
)
def test_prompt_sets(cells, prompt, others):
    reader, row = Reader({}), Row("here", cells)
    assert (reader.prompt(row), reader.other_columns(row)) == (prompt, others)


@pytest.mark.parametrize(
    "cells",
    [
        {"instruction": "a", "input": "b", "output": "c", "text": "### a b c"},
        {"instruction": "a", "context": "b", "response": "c"},
        {"question": "a\nb", "answer": "c"},
        {"problem": "a\nb", "solution": "c", "answer": "7"},
    ],
)
def test_instruction_sets_become_turns_for_a_chat_model_and_lines_for_any_other(cells, plain_codec, chat_codec):
    assert Reader({}, chat_codec.tokenizer).demonstration(Row("here", cells)) == ([user("a\nb")], "c")
    assert Reader({}, plain_codec.tokenizer).demonstration(Row("here", cells)) == ("a\nb", "\nc")


@pytest.mark.parametrize(
    ("column", "closing", "settings", "is_continued"),
    [
        ("prompt", "First, the", {}, True),
        ("prompt", "It was good.", {}, False),
        ("prompt", "It was good.", {"prefill": True}, True),
        ("prompt", "First, the", {"prefill": False}, False),
        ("messages", "42", {}, False),
        ("messages", "Answer:", {}, True),
    ],
)
def test_a_closing_assistant_turn_is_continued_or_removed(prepare, chat_codec, column, closing, settings, is_continued):
    report = prepare("prompts", [{column: [user("we"), assistant(closing)]}], codec=chat_codec, **settings)
    assert report["rendered"] == "<|start|>user\nwe<|end|><|start|>assistant\n" + closing * is_continued
    assert report["prefilled" if is_continued else "answered"] == 1 and "data.prefill" in report["warnings"]


def test_the_report_says_that_a_reward_model_reads_no_reasoning(prepare, chat_codec):
    answers = [("<think>hm</think>good", "<think>so</think>bad"), ("<think>hm</think>good", "<think>so</think>good")]
    rows = [{"prompt": [user("we")], "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    report = prepare("preferences", rows, codec=chat_codec)
    assert "⟦" not in report["rendered"], "no single token earns a reward model its loss"
    assert "hm" not in report["rendered"] and (report["removed"], report["reasoning"]) == ("<think>hm</think>", 1)
    assert ["only in their reasoning" in reason for reason in report["dropped"]] == [True]
    assert prepare("preferences", rows, codec=chat_codec, policy_data="preferences")["rows"] == 2


def test_a_gap_in_the_prompts_and_an_unknown_role_are_counted(prepare, chat_codec):
    assert prepare("prompts", "prompt,id\nwe,1\n,2\n", "a.csv")["no_prompt"] == 1
    assert prepare("preferences", [{"prompt": prompt} | PAIR for prompt in ("we", "", None)])["no_prompt"] == 1
    turns = [{"role": "customer", "content": "we"}] * 2
    assert prepare("prompts", [{"prompt": turns}], codec=chat_codec)["odd_role"] == 1


def test_words_that_are_parted_by_non_breaking_spaces_are_counted(prepare):
    rows = [{"prompt": "we\xa0had\xa0the\xa0soup"}, {"prompt": "we had 2\xa0kg of soup"}]
    report = prepare("prompts", rows)
    assert (report["rows"], report["odd_spaces"]) == (2, 1) and "non-breaking" in report["warnings"]

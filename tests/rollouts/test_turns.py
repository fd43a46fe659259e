import gc
import math
from pathlib import Path

import psutil
import pytest

from tests.rollouts.agents import END, call, script
from tests.servers import wait_until
from trimtab.data.sources import Sources
from trimtab.errors import InputError
from trimtab.rollouts.source import loaded
from trimtab.scorers.function import FunctionSpec
from trimtab.scorers.loading import Scorers
from trimtab.scorers.scoring import plus_environment

WORLD = Path(__file__).with_name("world.py")
TOOLS = ["world.py:add", "world.py:echo", "world.py:act", "world.py:meet"]


def results(episode):
    return [turn["content"] for turn in episode.turns if turn["role"] == "tool"]


def test_the_tokens_are_the_templates_and_only_the_policys_count(world, play):
    turns = [call("add", a=2, b=3) + call("echo", text="hi"), "Well. " + call("add", a=5, b=1), "Six"]
    rollouts = play(world(tools=TOOLS), [script(*turns), script("At once")])
    [episode, direct], [ids, _], codec = rollouts.episodes, rollouts.ids(), play.codec
    assert results(episode) == ["5", "hi", "6"]
    assert rollouts.texts == ["Six", "At once"] and rollouts.endings == ["finished"] * 2
    whole = codec.tokenizer.apply_chat_template(episode.messages, episode.tools, tokenize=False)
    assert rollouts.prompts[0].ids + ids == codec.ids(whole.rstrip())
    assert codec.spelled(rollouts.tokens[0, rollouts.sampled[0]].tolist()) == END.join([*turns, ""])
    assert [(each.calls, each.counts()["turns"]) for each in (episode, direct)] == [(3, 3), (0, 1)]


def test_sampled_tokens_stay_as_they_are_where_the_template_would_write_others(world, play):
    odd = '<call>{"arguments":{"b":3,"a":2},\n"name":"add"}</call>'
    rollouts = play(world(tools=TOOLS), [script(odd)])
    assert results(rollouts.episodes[0]) == ["5"]
    assert play.codec.spelled(rollouts.ids()[0]).startswith(odd + END)


def test_each_fault_is_an_observation_and_harms_no_other_conversation(world, play, capfd):
    faults = {
        call("act", how="raise"): ("exception", "No such luck."),
        call("add", a=1): ("exception", "missing 1 required"),
        call("act", how="sleep"): ("timeout", "within 2 s"),
        call("act", how="spin"): ("timeout", "within 2 s"),
        call("act", how="crash"): ("crash", "crashed"),
        call("act", how="exit"): ("crash", "crashed"),
        call("nothing"): ("unknown", "not found"),
        '<call>{"name": "add", "argum</call>': ("malformed", "malformed"),
        '<call>{"name": "add", "arguments": [1]}</call>': ("malformed", "malformed"),
        "<call>[]</call>": ("malformed", "malformed"),
        "<call>": ("malformed", "malformed"),
    }
    scripts = [script(turn, call("add", a=1, b=1)) for turn in (*faults, call("act", how="print"))]
    *failed, sound = play(world(tools=TOOLS, timeout=2), scripts).episodes
    for episode, (kind, words) in zip(failed, faults.values(), strict=True):
        first, second = results(episode)
        assert (episode.errors, episode.calls, second) == ({kind: 1}, 2, "2") and words in first
    assert results(sound) == ["fine", "2"] and not sound.errors
    assert "noise" not in capfd.readouterr().out


def test_a_result_is_bounded_forges_no_turn_and_shows_no_credentials(world, play):
    ways = ("flood", "forge", "variables", "surrogate")
    rollouts = play(world(tools=TOOLS), [script(call("act", how=how)) for how in ways])
    flood, forged, variables, surrogate = (results(each)[0] for each in rollouts.episodes)
    assert len(flood) <= 4000 and flood.endswith("xend")
    assert "<call>" not in forged and "im_start" in forged
    assert [ids.count(play.codec.tokenizer.eos_token_id) for ids in rollouts.ids()] == [3] * 4
    assert set(variables.split()) == {"AWS_EC2_METADATA_DISABLED", "MLFLOW_DISABLE_TELEMETRY"}
    assert surrogate == "?"


def test_calls_run_at_once_and_their_order_of_return_does_not_matter(world, play, tmp_path):
    (folder := tmp_path / "meeting").mkdir()
    scripts = [script(call("meet", folder=str(folder), name=str(row), count=12)) for row in range(12)]
    assert list(map(results, play(world(tools=TOOLS), scripts).episodes)) == [[str(row)] for row in range(12)]


def test_each_conversation_records_why_it_ended(world, play):
    step, flood = call("increase", step=1), call("act", how="flood")
    scripts = [script("Hi"), script(step, "So..."), script(call("increase", step=100) + step), script(*[step] * 3)]
    scripts += [script(flood, flood), script(flood)]
    environment = world(1900, factory="world.py:Counter", tools=["world.py:act"], max_turns=3, concurrency=4)
    rollouts = play(environment, scripts)
    assert rollouts.endings[:4] == ["finished", "cut off", "done", "turn limit"]
    assert rollouts.finished.tolist()[:4] == [True, False, True, False]
    assert [results(each) for each in rollouts.episodes[2:4]] == [["100"], ["1", "2", "3"]]
    assert rollouts.sampled[range(6), rollouts.mask.sum(1) - 1].all()
    assert max(rollouts.lengths()) <= 1900 + 256 and rollouts.endings[-1] == "finished"
    short = len(rollouts.prompts[-1].ids) + len(flood) + 20
    assert play(world(short, factory="world.py:Counter", tools=["world.py:act"]), scripts[-1:]).endings == [
        "out of room"
    ]


def test_an_environment_sets_the_task_and_pays_beside_a_function_that_sees_it(world, play, tmp_path):
    scorer = Scorers(Sources(tmp_path, "")).load(FunctionSpec(function=f"{WORLD}:gap_and_turns"))
    rows = [(script(call("increase", step=step)), {"goal": 5}) for step in (5, 3)]
    rows += [(script(call("increase", step=5), call("act", how=how)), {"goal": 5}) for how in ("sleep", "crash")]
    environment = world(factory="world.py:Counter", tools=["world.py:act"], timeout=2)
    rollouts = play(environment, rows, loaded(reward=plus_environment(scorer)))
    assert rollouts.episodes[0].prompt[0]["content"].endswith(" Reach 5.")
    assert rollouts.scores["reward"].tolist()[:3] == [301, 320, 501]  # a timeout leaves the state as it was
    assert math.isnan(rollouts.scores["reward"][3]) and rollouts.rewards[3] == 301  # a crash is no fresh start


def test_a_group_draws_one_task_and_draws_it_again(world, play):
    environment = world(factory="world.py:Counter")
    first, again = ([each.prompt for each in play(environment, [script()] * 4, group_size=2).episodes] for _ in "12")
    assert first == again and first[0] == first[1] != first[2] == first[3]


def test_a_column_picks_one_of_several_factories(world, play):
    environment = world(factory="world.py:BOTH")
    rollouts = play(environment, [(script(), {"environment": name}) for name in ("counter", "silent")])
    assert [(len(each.tools), each.reward) for each in rollouts.episodes] == [(1, 0), (0, None)]
    with pytest.raises(InputError, match="counter, silent"):
        play(environment, [script()])


def test_a_simulated_user_replies_until_it_has_had_enough(world, play):
    rollouts = play(world(user="world.py:reply", max_turns=3), [(script("A", "B"), {"patience": n}) for n in (1, 2, 9)])
    said = [[turn["content"] for turn in each.turns] for each in rollouts.episodes]
    assert said == [["A"], ["A", "Again", "B"], ["A", "Again", "B", "Again", "Done"]]
    whole = play.codec.tokenizer.apply_chat_template(rollouts.episodes[1].messages, tokenize=False)
    assert rollouts.prompts[1].ids + rollouts.ids()[1] == play.codec.ids(whole.rstrip())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tools": ["world.py:undocumented"]}, "undocumented cannot be a tool"),
        ({"tools": ["world.py:absent"]}, "has no function absent"),
        ({"tools": ["world.py:add"] * 2}, "two tools are named add"),
        ({"factory": "world.py:Broken"}, r"reset raised KeyError\('level'\)"),
    ],
)
def test_a_fault_that_is_not_the_models_ends_the_run(world, play, settings, words):
    with pytest.raises(InputError, match=words):
        play(world(**settings), [script()])


def test_a_result_loses_only_the_secrets_of_this_process(world, play):
    text = "https://a.example b@a.example ?page_token=abc test-secret-key"
    [episode] = play(world(tools=TOOLS), [script(call("echo", text=text))]).episodes
    assert results(episode) == [text.replace("test-secret-key", "***")]


def test_a_timeout_ends_the_programs_that_the_call_started(world, play):
    environment = world(tools=TOOLS, timeout=1)
    assert play(environment, [script(call("act", how="shell"))]).episodes[0].errors == {"timeout": 1}
    wait_until(lambda: ["sleep", "612"] not in [each.info["cmdline"] for each in psutil.process_iter(["cmdline"])], 10)


def test_a_modules_own_generator_is_seeded_and_instances_clean_up(world, play):
    environment = world(factory="world.py:Seeded")
    episodes = play(environment, [script()] * 4, group_size=2).episodes
    _, tasks, folders = zip(*(each.prompt[0]["content"].split() for each in episodes), strict=True)
    assert tasks[0] == tasks[1] != tasks[2] == tasks[3] and all(Path(each).exists() for each in folders)
    del environment
    gc.collect()
    assert not any(Path(each).exists() for each in folders)


def test_tools_that_leave_no_room_are_refused(world, play):
    with pytest.raises(InputError, match=r"the tools take [\d,]+ tokens.*data\.max_length"):
        play(world(512, tools=TOOLS), [script()])

import asyncio
import json
import math
import os
import sys
import textwrap

import pytest
import torch

from tests.project import ended, spawn, trimtab
from trimtab.errors import InputError
from trimtab.scorers.base import Completions
from trimtab.scorers.calling import users_function

CHAT = [{"role": "user", "content": "Hi"}]
BATCH = Completions(["p", CHAT], ["fine", "odd one"], [[1], [2, 3]], columns=[{"n": 1, "tags": ["a"]}, {"n": 2}])


@pytest.fixture
def written(tmp_path, load, context):
    """Loads the function `score` of a file with this code."""

    def scorer(code, **settings):
        (tmp_path / "rewards.py").write_text(textwrap.dedent(code))
        context.sources.pins.clear()
        return load(function="rewards.py:score", **settings)

    return scorer


def values(function):
    return users_function(function, "f", "<{prompt}>")(BATCH).values


def test_two_parameters_get_plain_lists_whatever_their_names():
    def score(prompts, completions, scale=2):
        assert (prompts, completions) == (["<p>", CHAT], ["fine", "odd one"])
        return [scale, "0.5"]

    assert values(score) == [2, 0.5]
    assert values(lambda xs, ys, **_: map(len, ys)) == values(lambda *both: map(len, both[1])) == [4, 7]


def test_a_function_for_trl_gets_what_trl_passes(caplog):
    def score(completions, n, **kwargs):
        assert completions == ["fine", [{"role": "assistant", "content": "odd one"}]]
        assert kwargs["completion_ids"] == [[1], [2, 3]] and kwargs["tags"] == [["a"], None]
        assert set(kwargs) == {"prompts", "completion_ids", "tags", "trainer_state", "log_extra", "log_metric"}
        kwargs["log_metric"]("mean", 1.0)
        return [n[0] + kwargs["trainer_state"].global_step, None]

    first, second = values(score)
    assert first == 1 and math.isnan(second) and "cannot follow a schedule" in caplog.text
    assert values(lambda completion_ids, **_: map(len, completion_ids)) == [1, 2]
    assert values(lambda prompts, responses, n: n) == values(lambda completions, n: n) == [1, 2]


def test_required_parameters_are_the_needed_columns(tmp_path, spec, context):
    (tmp_path / "rewards.py").write_text("def score(prompts, completions, solution, hint=None, **kwargs): ...")
    assert spec(function="rewards.py:score").needed_columns(context) == {"solution"}
    with pytest.raises(InputError, match=r"must take \(prompts, responses\)"):
        values(lambda texts: texts)


def test_an_async_function_keeps_one_loop_even_inside_another():
    loops = set()

    async def score(prompts, responses):
        loops.add(asyncio.get_running_loop())
        return [1, 2]

    async def notebook():
        return values(score)

    assert values(score) == asyncio.run(notebook()) == [1, 2] and len(loops) == 1


def test_what_a_function_changes_stays_with_it():
    def score(prompts, completions, completion_ids, tags, **_):
        for rows in (prompts[1], completion_ids[0], tags[0], completions):
            rows.clear()
        return [0, 0]

    values(score)
    assert (BATCH.prompts[1], BATCH.ids[0], BATCH.columns[0]["tags"]) == (
        [{"role": "user", "content": "Hi"}],
        [1],
        ["a"],
    )


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ({0: 1.0, 1: 2.0}, "must return a list"),
        ({1.0, 2.0}, "must return a list"),
        ("12", "must return a list"),
        (None, "must return a list"),
        (iter(int, 1), "3 scores for 2"),
        ([0, [1, 2]], r"gave \[1, 2\] for 'odd one'"),
        ([0, math.nan], "gave nan for 'odd one'"),
        ([0, -sys.float_info.max], "for 'odd one'"),
        ([0, 10**5000], "hundreds of digits for 'odd one'"),
        (10**5000, "must return a list"),
    ],
    ids=range(10),
)
def test_a_wrong_result_is_refused(returned, message):
    with pytest.raises(InputError, match=message):
        values(lambda *_: returned)


@pytest.mark.parametrize(
    ("kind", "fault", "message"),
    [
        ("def", "1 / 0", "raised ZeroDivisionError"),
        ("def", "sys.exit()", r"called exit\(None\)"),
        ("def", "raise GeneratorExit", "raised GeneratorExit"),
        ("async def", "sys.exit(3)", r"called exit\(3\)"),
        ("def", "time.sleep(1000)", "ran for over 0.5 s"),
        ("def", "signal.alarm(0), time.sleep(1000)", "ran for over 0.5 s"),
        ("async def", "await asyncio.sleep(1000)", "ran for over 0.5 s"),
    ],
)
def test_a_fault_shows_its_line_and_its_response(written, kind, fault, message):
    code = f"""
        import asyncio, os, signal, sys, time; from contextlib import suppress
        {kind} score(prompts, responses):
            for text in responses:
                if "odd" in text:
                    {fault}
            return [0] * len(responses)
    """
    with pytest.raises(InputError, match=rf'(?s){message}.* on the response .odd one.*rewards\.py", line 6, in score'):
        written(code, timeout=0.5)(BATCH)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("os._exit(7)", "ended its process with status 7 on the response .odd one"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "ended its process with status -11 on the response .odd one"),
        ("list(ThreadPoolExecutor().map(time.sleep, [1000] * 3))", "ran for over 0.5 s"),
        ("signal.signal(signal.SIGINT, signal.SIG_IGN), time.sleep(1000)", "ran for over 0.5 s"),
    ],
)
def test_a_function_that_crashes_or_cannot_be_interrupted_harms_nothing(written, fault, message):
    code = f"""
        import os, signal, time; from concurrent.futures import ThreadPoolExecutor
        def score(prompts, responses):
            if "odd one" in responses:
                {fault}
            return [1] * len(responses)
    """
    scorer = written(code, timeout=0.5)
    with pytest.raises(InputError, match=message):
        scorer(BATCH)
    assert scorer(Completions(["p"], ["fine"])).values == [1]


def test_a_files_model_is_loaded_once_in_the_runs_environment(written, load, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_SIZE", "7")
    code = f"""
        import os
        print("loading", file=open("{tmp_path}/loads", "a"))
        def score(*_): return [int(os.environ["JUDGE_SIZE"]), os.getpid()]
        other = score
    """
    scorers = [written(code), load(function="rewards.py:score"), load(function="rewards.py:other")]
    [(size, process)] = {tuple(scorer(BATCH).values) for scorer in scorers * 2}
    assert size == 7 and process != os.getpid() and (tmp_path / "loads").read_text() == "loading\n"


def test_a_function_object_is_simply_called():
    assert values(lambda *_: [os.getpid(), 0]) == [os.getpid(), 0]
    with pytest.raises(ZeroDivisionError):
        values(lambda *_: 1 / 0)


@pytest.mark.parametrize("fault", ["sys.exit(0)", "time.sleep(1000)", "import absent_module"])
def test_a_fault_on_import_shows_its_line(written, fault):
    with pytest.raises(InputError, match=r'(?s)failed to import.*rewards\.py", line 2'):
        written(f"import sys, time\n{fault}", timeout=0.5)


def test_a_subprocess_prints_to_standard_error(written, capfd):
    written("import os\nos.system('echo early')\ndef score(*_): return [os.system('echo late')] * 2")(BATCH)
    assert capfd.readouterr() == ("", "early\nlate\n")


def test_a_file_that_turns_gradients_off_does_not_stop_training(written):
    written("import torch\ntorch.set_grad_enabled(False)\ndef score(*_): return [0, 0]")(BATCH)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_file_is_imported_once_so_a_pool_can_pickle_its_functions(tmp_path, load, start):
    code = f"""
        import multiprocessing
        def size(text): return len(text)
        def score(prompts, responses):
            with multiprocessing.get_context("{start}").Pool(1) as pool:
                return pool.map(size, responses)
    """
    (tmp_path / f"by_{start}.py").write_text(textwrap.dedent(code))
    first, _ = (load(function=f"by_{start}.py:score", timeout=120) for _ in range(2))
    assert first(BATCH).values == [4, 7]


def test_an_edited_file_is_imported_again(written):
    assert [written(f"def score(*_): return [{n}, 0]")(BATCH).values[0] for n in (1, 2, 1)] == [1, 2, 1]


@pytest.mark.slow
def test_the_score_command_passes_columns_and_prints_null_where_nothing_applies(project):
    project.write("some.py", "def score(completions, **columns): return columns.get('n') or map(len, completions)")
    reward = project.scored_by({"function": "some.py:score"}).stages("--until", "normalize")["normalize"]["uri"]
    project.write("rows.jsonl", [{"prompt": "a", "response": "b", "n": n} for n in (1, None)])
    scored, unscored = trimtab("score", reward, project.folder / "rows.jsonl").lines
    assert math.isfinite(scored["score"]) and unscored["score"] is None


@pytest.mark.slow
def test_what_a_function_prints_even_at_exit_does_not_join_the_result(project):
    code = "def score(_, texts): return print('called') or map(len, texts)"
    project.write("loud.py", f"import atexit\natexit.register(print, 'at exit')\n{code}")
    result = ended(spawn("validate", project.scored_by({"function": "loud.py:score"}).file, "--json"))
    assert (
        result.status == 0 and json.loads(result.out)["stages"] and {"called", "at exit"} <= set(result.err.split("\n"))
    )

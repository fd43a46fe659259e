import socket
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.rollouts.agents import call, script
from tests.rollouts.test_turns import results
from tests.servers import Server, free_port, needed
from trimtab.errors import TransientError

pytestmark = pytest.mark.slow


def serving(folder, file, *arguments):
    python = Path(needed("openenv")).with_name("python") if file == "openenv" else sys.executable
    port = free_port()

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    command = [python, Path(__file__).with_name(f"{file}_server.py"), port, *arguments]
    return Server(folder, port, command, listens, FASTMCP_CHECK_FOR_UPDATES="off")


def test_an_mcp_servers_errors_are_observations_and_its_outage_is_not(world, play, tmp_path):
    with serving(tmp_path, "mcp") as server:
        environment = world(tools=["world.py:add", {"mcp": f"{server.url}/mcp"}], timeout=5)
        turns = [call("enter", door="blue"), call("enter", door="wall"), call("enter"), call("enter", door="stuck")]
        episodes = play(environment, [script(turn, call("look")) for turn in turns]).episodes
        assert [tool["function"]["name"] for tool in episodes[0].tools] == ["add", "look", "enter", "busy"]
        assert [list(each.errors) for each in episodes] == [[], ["exception"], ["exception"], ["timeout"]]
        assert results(episodes[0])[0] == "Entered blue" and {results(each)[1] for each in episodes} == {"red"}
        for turn in (call("busy"), call("enter", door="trap"), "Hello"):  # a 503; it dies in a call; it is not there
            with pytest.raises(TransientError, match=server.url):
                play(environment, [script(turn)])


def test_an_openenv_server_that_has_few_sessions_serves_a_whole_batch(world, play, tmp_path):
    with serving(tmp_path, "openenv", 2, "step") as server:
        environment = world(openenv=server.url.replace("http", "ws"), timeout=2)
        red, blue = call("step", door="red"), call("step", door="blue")
        rows = [(script(red, blue), {"colour": colour}) for colour in ("red", "blue", "green")]
        rollouts = play(environment, [*rows, script(call("step"), red), script(call("step", door="stuck"), red)])
        episodes = rollouts.episodes
        assert [each.reward for each in episodes] == [1, 0.75, -0.5, 1, 0.75]
        assert rollouts.endings == ["done", "done", "finished", "done", "done"]
        assert [list(each.errors) for each in episodes[2:]] == [[], ["exception"], ["timeout"]]
        assert episodes[1].prompt[0]["content"].endswith(" Find blue.") and results(episodes[1]) == ["No", "Yes"]
        with pytest.raises(TransientError, match="does not answer"):
            play(environment, [script(call("step", door="trap"))])


@pytest.mark.parametrize("kind", ["mcp", "openenv"])
def test_a_run_trains_against_a_server(project, tmp_path, kind):
    from tests.rollouts.tasks import with_doors
    from trimtab.runtime.mirror import history_of

    project.write(
        "red.py", "def red(completions, **_):\n    return ['Entered red' in str(each) for each in completions]"
    )
    with serving(tmp_path, kind, *[8, "tools"] * (kind == "openenv")) as server:
        with_doors(project, monitor__checks=0, normalize__samples=16, policy__batch_size=16)
        environment = {"openenv": server.url} if kind == "openenv" else {"tools": [{"mcp": f"{server.url}/mcp"}]}
        project.set(environment=environment | {"max_turns": 2, "concurrency": 8})
        project.set(reward={"scorer": {"function": "red.py:red"}} if kind == "mcp" else {})
        history = history_of(project.stages("--until", "tune-policy")["tune-policy"]["uri"])
    assert min(history.curve("tool_calls")[1]) > 1.5 and max(history.curve("tool_errors")[1]) < 0.5
    assert 0 < max(history.curve("reward_raw")[1]) < 1 and max(history.curve("grad_norm")[1]) > 0

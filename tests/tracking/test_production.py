"""Traces as data, as MLflow's autologging writes them to a real server."""

import json
import time
import uuid
from pathlib import Path

import mlflow
import openai
import pytest
from mlflow.entities import AssessmentSource
from packaging.version import Version

from tests.tiny import BAD, GOOD
from tests.tracking.application import application, assistant, last_trace, user
from trimtab.config.reading import read_config
from trimtab.data import snapshots
from trimtab.data.content import turns_of
from trimtab.data.sources import temporary_sources
from trimtab.data.tally import Tally
from trimtab.data.token_tables import parquet_rows
from trimtab.stages.job import roles_of
from trimtab.stages.keys import Keys
from trimtab.store.artifacts import Store
from trimtab.tracking import production

pytestmark = pytest.mark.slow
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
SCRUB = """
import json

def scrub(row):
    return json.loads(json.dumps(row).replace("ann@example.com", "EMAIL"))
"""


@pytest.fixture
def app(project, models, mlflow_server):
    project.set(tracking_uri=mlflow_server.url, model=str(models("llama", "chat")), reward={}, monitor__checks=0)
    with application(mlflow_server.url, name := f"bot-{uuid.uuid4().hex[:8]}") as app:
        app.name = name
        yield app


def thumb(trace, value, **options):
    return mlflow.log_feedback(trace_id=trace, name="thumbs", value=value, **options)


def read(project, role, **source):
    """Return the role's rows, with their split keys, and what was dropped."""
    method = {"feedback": "kto", "preferences": "dpo"}.get(role)
    project.set(data={role: source}, policy={"method": method} if method else {})
    config = read_config(project.set(reward={"scorer": {"contains": "a"}} if role == "prompts" else {}).file)
    with temporary_sources(config.tracking_uri) as sources:
        sources.store, tally = Store(config.store), Tally(role)
        digest = Keys(config, sources).hashed["data"][role]
        roles = roles_of(config, sources)
        rows = [each._replace(id=roles.key(each)) for each in roles.read(roles.own(role), tally)]
    return rows, tally.dropped + tally.left_out, digest


def said(row):
    return [turn["content"] for turn in row.prompt], [[t["content"] for t in turns_of(r)] for r in row.responses]


def test_thumbs_corrections_and_requests_become_rows_of_the_rated_turn(project, app):
    dialogue = [user("one"), assistant("earlier"), user("two")]
    thumb(plain := app.traced(dialogue, "good"), True)
    mlflow.log_expectation(trace_id=plain, name="better", value="great")
    thumb(app.traced("streamed", "bad", stream=True), "thumbs_down")
    thumb(app.traced("long", "we it", finish="length"), True)
    told = json.dumps({"message": assistant("fine"), "finish_reason": "stop"})
    app.client.responses.create(model=told, instructions="staff", input="responses")
    thumb(last_trace(), 1)
    with mlflow.start_span("agent") as agent:
        calling = app.chat("agent", {"role": "assistant", "content": None, "tool_calls": [CALL]}, tools=TOOLS)
        result = {"role": "tool", "tool_call_id": "c1", "content": "2"}
        agent.set_outputs(app.chat([user("agent"), calling, result], "it is 2", tools=TOOLS).content)
        app.chat("is that safe?", "yes, safe")
    thumb(last_trace(), True)
    app.traced("unrated", "soup")

    with pytest.raises(openai.InternalServerError):
        app.chat("failed", "", finish="error")
    thumb(last_trace(), False)
    thumb(app.traced([user([{"type": "image_url", "image_url": {"url": "x"}}])], "a picture"), True)
    thumb(app.traced("stars", "soup"), 4)
    with mlflow.start_span("no model"):
        pass
    thumb(last_trace(), True)
    tied = app.traced("tied", "soup")
    for who, value in (("a", True), ("b", False)):
        thumb(tied, value, source=AssessmentSource("HUMAN", who))
    thumb(tied, True, source=AssessmentSource("LLM_JUDGE", "judge"))

    rows, dropped, _ = read(project, "feedback", traces=app.name, assessment="thumbs")
    assert [(*said(row), *row.grades) for row in rows] == [
        (["one", "earlier", "two"], [["good"]], 1),
        (["streamed"], [["bad"]], 0),
        (["long"], [["we it"]], 1),
        (["staff", "responses"], [["fine"]], 1),
        (["agent"], [["", "2", "it is 2"]], 1),
    ]
    assert turns_of(rows[-1].responses[0])[0]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1}}
    assert rows[-1].prompt[0]["tools"] == TOOLS and sorted(dropped.values()) == [1, 1, 1, 2]
    project.set(data__validation_share=1e-9)
    tokens = list(parquet_rows(Path(project.stages("--until", "tokenize")["tokenize"]["uri"], "train.parquet")))
    assert [row["tails"][0][-1] == 0 for row in tokens[:3]] == [True, True, False], "a cut answer gets no end token"

    [pair], *_ = read(project, "preferences", traces=app.name, expectation="better")
    assert said(pair) == (["one", "earlier", "two"], [["great"], ["good"]]) and pair.grades == [1, 0]
    [shown], *_ = read(project, "demonstrations", traces=app.name, expectation="better")
    assert said(shown) == (["one", "earlier", "two"], [["great"]]) and shown.prompt[1]["weight"] == 0
    liked, *_ = read(project, "demonstrations", traces=app.name, assessment="thumbs")
    assert [row.prompt[-1]["content"] for row in liked] == ["two", "responses", "2"]
    assert "tool_calls" in liked[-1].prompt[1] and "weight" not in liked[-1].prompt[1], "its call is learned too"
    prompts, dropped, _ = read(project, "prompts", traces=app.name)
    assert {"unrated", "failed", "agent"} < {row.prompt[-1]["content"] for row in prompts} and dropped.total() == 2


def test_a_session_stays_on_one_side_even_if_its_history_is_cut_and_is_scrubbed_before_it_is_stored(project, app):
    for turns in ([user("I am ann@example.com")], [user("two")], [user("two"), assistant("b"), user("three")]):
        with mlflow.start_span("turn"):
            mlflow.update_current_trace(metadata={"mlflow.trace.session": "it's 1"})
            app.chat(turns, "good")
        if turns[0]["content"] == "two":
            thumb(last_trace(), True)
    thumb(app.traced("I am ann@example.com", "bad"), False)
    thumb(app.traced("two", "bad"), False)
    transform = f"{project.write('scrub.py', SCRUB)}:scrub"
    rows, *_ = read(project, "feedback", traces=app.name, assessment="thumbs", transform=transform)
    assert rows[0].id == rows[1].id == rows[2].id != rows[3].id
    stored = "".join(path.read_text() for path in project.folder.rglob("rows.jsonl"))
    assert "EMAIL" in stored and "example.com" not in stored


def test_a_later_snapshot_follows_late_changed_and_deleted_feedback_and_fetches_only_that(project, app, monkeypatch):
    client, experiment = project.mlflow, project.mlflow.get_experiment_by_name(app.name).experiment_id
    traces = []
    for number in range(12):  # three in each of four hours
        began = (time.time_ns() // (3600 * 10**9) - 9 + number // 3) * 3600 * 10**9 + number * 10**6
        inputs = {"messages": [user(f"question {number}")]}
        root = client.start_trace("chat", "CHAT_MODEL", inputs, experiment_id=experiment, start_time_ns=began)
        client.end_trace(root.trace_id, assistant("good"))
        traces.append(root.trace_id)
    mlflow.flush_trace_async_logging()
    thumbs = [thumb(trace, number % 2 == 0) for number, trace in enumerate(traces) if number != 2]

    fetched, listed, whole, pages = [], [], production.Production.whole, production.Production.pages
    monkeypatch.setattr(production.Production, "whole", lambda self, ids: fetched.extend(ids) or whole(self, ids))
    monkeypatch.setattr(production.Production, "pages", lambda self, hour: listed.append(hour) or pages(self, hour))
    monkeypatch.setattr(production, "PAGE", 2)
    monkeypatch.setattr(production, "MOST_COUNTS", 5)
    monkeypatch.setattr(snapshots, "FEWEST_RELISTED", 1)

    def labels():
        fetched.clear(), listed.clear()
        rows, _, digest = read(project, "feedback", traces=app.name, assessment="thumbs")
        return {int(row.prompt[0]["content"].split()[1]): row.grades[0] for row in rows}, digest

    counts = Version(mlflow.__version__) >= production.COUNTS_BY_TRACE  # an older server is listed whole
    wanted, first = labels()
    assert wanted == {number: 1 - number % 2 for number in range(12) if number != 2} and len(listed) == 4
    assert labels() == (wanted, first) and not fetched and len(listed) == (1 if counts else 4)

    thumb(traces[2], True)
    mlflow.override_feedback(trace_id=traces[0], assessment_id=thumbs[0].assessment_id, value=False)
    mlflow.delete_assessment(traces[3], thumbs[2].assessment_id)
    client.delete_traces(experiment, trace_ids=[traces[4]])
    wanted = {number: label for number, label in (wanted | {0: 0, 2: 1}).items() if number not in (3, 4)}
    assert labels()[0] == wanted and sorted(fetched) == sorted([traces[0], traces[2]])
    assert len(listed) == (3 if counts else 4)

    for number in (9, 10):  # their hour's counts stay as they were
        mlflow.override_feedback(
            trace_id=traces[number], assessment_id=thumbs[number - 1].assessment_id, value=number == 9
        )
    assert [labels()[0] for _ in range(4)][-1] == wanted | {9: 1, 10: 0}
    monkeypatch.setattr(production, "server_version", lambda uri: "3.10.0")
    assert labels()[0] == wanted | {9: 1, 10: 0} and not fetched and len(listed) == 4


@pytest.mark.parametrize("cleaner", [pytest.param("retention", marks=pytest.mark.thorough), "gc"])
def test_a_deleted_trace_is_erased_with_all_that_quotes_it_though_its_model_still_serves(
    project, app, mlflow_server, cleaner
):
    for number in range(12):
        thumb(app.traced(f"xyzzy {number}", (GOOD if number % 2 else BAD)[0]), bool(number % 2))
    project.set(
        data={"feedback": {"traces": app.name, "assessment": "thumbs"}}, start="champion", monitor={"checks": 1}
    )
    project.set(policy={"method": "kto"}, evaluate__judge={"contains": "e"}, promote={"samples": 8})
    first = project.run()
    project.mlflow.set_registered_model_alias(project.config["name"], "champion", "1")
    in_mlflow = mlflow_server.log.parent / "artifacts" / project.runs()[0].info.experiment_id

    def quoting():
        files = [path for root in (project.folder, in_mlflow) for path in root.rglob("*") if path.is_file()]
        return {path.name for path in files if b"xyzzy" in path.read_bytes() or path.suffix == ".parquet"}

    assert {"rows.jsonl", "report.html", "samples.json", ".history.json", "train.parquet"} <= quoting()
    experiment = project.mlflow.get_experiment_by_name(app.name).experiment_id
    project.mlflow.delete_traces(experiment, max_timestamp_millis=int(time.time() * 1000))
    idle = project.set(retention={"days": 0} if cleaner == "retention" else None).run()
    assert idle["verdict"] == "Nothing is new"
    if cleaner == "gc":
        assert project("gc", "--json").json["erased"] == [] and quoting()
        assert project("gc", "--older-than", 0, "--delete", "--json").json["erased"] == [first["execution"]]
    assert not quoting()
    assert project("export", project.folder / "served").status == 0
    assert project("gc", "--older-than", 0, "--json").json["erased"] == []

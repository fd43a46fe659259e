"""Start a run on Kubeflow Pipelines, or set its schedule there."""

import json
import logging
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kfp
import yaml
from kfp_server_api import ApiException
from urllib3.exceptions import HTTPError

from trimtab.backends.cluster import overrides_argument, platform_of, resource_name
from trimtab.backends.kubeflow.pipeline import compile_kfp
from trimtab.config.schema import Config
from trimtab.errors import InputError, Stopped, TransientError, TrimtabError
from trimtab.redaction import redacted
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.faults import Failure, retry_transient
from trimtab.runtime.finish import close_abandoned
from trimtab.runtime.outcome import make_outcome

log = logging.getLogger(__name__)

SECONDS_BETWEEN_POLLS = 5
ENDED = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")


@dataclass(frozen=True)
class KfpSubmission:
    config: Config
    host: str
    namespace: str | None = None
    token: str | None = None
    upload: bool = False

    def run(self, overrides: dict[str, Any], wait: bool, until: str = "") -> dict[str, Any]:
        """Start one run. With `until`, that run alone ends after that stage."""
        arguments = overrides_argument(self.config, overrides) | ({"until": until} if until else {})
        with self._connected(until) as (client, common):
            if not platform_of(self.config).schedule:
                for identity in self._schedules(client, common["experiment_id"]):
                    client.disable_recurring_run(identity)
                    log.info("The config has no schedule, so the recurring run %s was disabled.", identity)
            run = client.run_pipeline(job_name=self.config.name, params=arguments, **common)
        if not wait:
            return {"kfp_run_id": run.run_id, "state": run.state}
        state = self._wait(run.run_id)
        return {"kfp_run_id": run.run_id, "state": state} | outcome_of(self.config, run.run_id, state)

    def schedule(self, controller_timezone: str) -> dict[str, Any]:
        platform, name = platform_of(self.config), resource_name(self.config)
        if platform.timezone != controller_timezone:
            raise InputError(
                f"platform.timezone is {platform.timezone}, but KFP reads every schedule in its controller's zone, "
                f"taken to be {controller_timezone}. Write the schedule in that zone, or set CRON_SCHEDULE_TIMEZONE "
                f"on ml-pipeline-scheduledworkflow and pass --controller-timezone {platform.timezone}."
            )
        cron = f"0 {platform.schedule}"  # KFP's first field is the second
        with self._connected() as (client, common):
            replaced = self._schedules(client, common["experiment_id"])
            # KFP cannot edit one. The new one comes first, so that a failure never leaves no schedule.
            new = client.create_recurring_run(
                job_name=name, cron_expression=cron, max_concurrency=1, no_catchup=True, **common
            )
            for identity in replaced:
                client.disable_recurring_run(identity)  # deleting it would delete its running workflow too
        return {"recurring_run_id": new.recurring_run_id, "cron": cron, "replaced": replaced}

    def _wait(self, run_id: str) -> str:
        """Return the run's last state. The client's own wait would never end for a run that was cancelled."""

        def read() -> str:
            with connected(self.host, self.namespace, self.token) as client:
                return client.get_run(run_id).state

        log.info("Waiting for the run %s. It goes on if you stop waiting.", run_id)
        while (state := retry_transient(read)) not in ENDED:
            time.sleep(SECONDS_BETWEEN_POLLS)
        return state

    def _schedules(self, client: Any, experiment_id: str) -> list[str]:
        """Return the ids of this config's recurring runs that are not disabled."""
        name = resource_name(self.config)
        named = json.dumps({"predicates": [{"key": "display_name", "operation": "EQUALS", "string_value": name}]})
        options = {"page_size": 100, "experiment_id": experiment_id, "filter": named}
        pages = [client.list_recurring_runs(**options)]
        while pages[-1].next_page_token:
            pages.append(client.list_recurring_runs(page_token=pages[-1].next_page_token, **options))
        runs = [run for page in pages for run in page.recurring_runs or []]
        return [run.recurring_run_id for run in runs if run.display_name == name and run.status != "DISABLED"]

    @contextmanager
    def _connected(self, until: str = "") -> Iterator[tuple[Any, dict[str, Any]]]:
        """The client, and the arguments that a run and a recurring run share."""
        platform, documents = platform_of(self.config), compile_kfp(self.config, self.upload, until)
        with tempfile.TemporaryDirectory() as folder, connected(self.host, self.namespace, self.token) as client:
            package = Path(folder) / "pipeline.yaml"
            package.write_text(yaml.safe_dump_all(documents))
            experiment = client.create_experiment(self.config.name, namespace=self.namespace)
            own_account = "service_account" in platform.model_fields_set  # else KFP's own runner's
            yield (
                client,
                {
                    "experiment_id": experiment.experiment_id,
                    "pipeline_package_path": str(package),
                    "service_account": platform.service_account if own_account else None,
                },
            )


def outcome_of(config: Config, run_id: str, state: str) -> Record:
    """KFP tells only a run's state, so its outcome comes from the store."""
    execution = Execution(config, run_id)
    try:
        if execution.read("begun"):
            return close_abandoned(execution)
        why = "before any step began. Its pods may be forbidden, or unable to start: see the run's page in KFP."
    except TrimtabError as fault:
        if state == "SUCCEEDED":
            log.warning("The run has succeeded, but its result cannot be read from here. %s", fault)
            return {}
        why = f"and the store, which has the cause, cannot be read from here. {fault}"
    failure = Failure("Kubeflow", f"It ended as {state} {why}", Stopped.exit_status if state == "CANCELED" else 1)
    return make_outcome(config.name, run_id, {}, failure)


@contextmanager
def connected(host: str, namespace: str | None, token: str | None) -> Iterator[Any]:
    """Yield a client, and explain its failures."""
    where = redacted(f"Kubeflow Pipelines at {host}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield kfp.Client(host, existing_token=token, namespace=namespace or "kubeflow")
    except ApiException as error:
        if 400 <= (error.status or 500) < 500 and error.status != 429:
            raise InputError(
                f"{where} refused with {error.status}: {redacted(str(error.body))[:300]} "
                "Check --host, --namespace and the token."
            ) from None
        raise TransientError(f"{where} failed with {error.status}. Try again later.") from None
    except (HTTPError, TimeoutError) as error:
        raise TransientError(f"{where} did not answer ({type(error).__name__}). Check --host.") from None

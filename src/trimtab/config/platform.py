"""The `platform` section: how the pipeline runs on a cluster. No stage's result depends on it."""

import re
from collections.abc import Iterable
from typing import Annotated, Literal
from zoneinfo import available_timezones

from pydantic import AfterValidator, BeforeValidator, Field

from trimtab.config.section import Section
from trimtab.redaction import SECRETS, without_login

TIMEOUT, PENDING_TIMEOUT, LONGEST_BACKOFF = 86400, 1800, 3600  # seconds

Quantity = Annotated[
    str, Field(pattern=r"^\d+(\.\d+)?(m|[kMGT]|[KMGT]i)?$"), BeforeValidator(str, json_schema_input_type=str | float)
]
ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$")]
Label = Annotated[str, Field(pattern=r"^[\w./-]*$")]
Image = Annotated[str, Field(pattern=r"^[\w][\w./:@-]*$")]
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_CRON_FIELDS = {"minute": (0, 59), "hour": (0, 23), "day": (1, 31), "month": (1, 12), "weekday": (0, 6)}
_CRON_WORDS = {"month": _MONTHS, "weekday": _DAYS}


def _seconds(duration: object) -> object:
    match = re.fullmatch(r"(\d+)([smhd])", str(duration))
    return int(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]] if match else duration


Duration = Annotated[int, Field(gt=0), BeforeValidator(_seconds, json_schema_input_type=int | str)]


def _cron_line(line: str) -> str:
    """Allow only what Kubeflow Pipelines and Argo read the same way. Cron libraries allow more."""
    if len(fields := line.lower().split()) != 5:
        raise ValueError('write five fields (minute, hour, day, month, weekday), such as "0 2 * * *"')
    for (name, (low, high)), field in zip(_CRON_FIELDS.items(), fields, strict=True):
        known = {str(n): n for n in range(low, high + 1)} | {
            word: low + n for n, word in enumerate(_CRON_WORDS.get(name, ()))
        }
        for part in field.split(","):
            match = re.fullmatch(r"(?:\*|0?(\w+)(?:-0?(\w+))?)(?:/[1-9]\d*)?", part)
            ends = [known.get(end, -1) for end in match.groups() if end] if match else [-1]
            if -1 in ends or ends != sorted(ends):
                raise ValueError(f"{field} is not a valid {name}: use *, or values and ranges from {low} to {high}")
    return " ".join(fields)


def _time_zone(name: str) -> str:
    if name != "UTC" and name not in available_timezones():
        raise ValueError("use a name from the tz database, such as Europe/Paris")
    return name


def _plain_settings(env: dict[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if name in SECRETS or re.search(r"(TOKEN|SECRET|PASSWORD|API_KEY)$", name) or value != without_login(value):
            raise ValueError(f"{name} is a credential, and the config is no secret. Put it in platform.secret")
        if "{{" in value:
            raise ValueError(f"the engines would read {{{{ in {name} as a template. Put it in platform.secret")
    return env


def _as_text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool | int | float) else value


Environment = Annotated[
    dict[
        Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")],
        Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | float | bool)],
    ],
    AfterValidator(_plain_settings),
]


class Toleration(Section):
    key: Label | None = None
    operator: Literal["Equal", "Exists"] = "Equal"
    value: Label | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None


class Pod(Section):
    image: Image | None = Field(None, description="Default: `platform.image`.")
    gpus: int | None = Field(None, ge=0, description="Default: `platform.gpus`, where the stage uses one.")
    gpu_memory: Quantity | None = Field(None, description="Of each GPU, for `validate`'s estimate. Default: `80Gi`.")
    nodes: int | None = Field(None, ge=1, description="Default: `platform.nodes`, where the stage trains.")
    cpu: Quantity | None = Field(None, description="Cores to request.")
    memory: Quantity | None = Field(None, description="Both the request and the limit, such as `16Gi`.")
    shared_memory: Quantity | None = Field(None, description="The size of `/dev/shm`. Default: `2Gi`.")
    disk: Quantity | None = Field(None, description="Local storage to request for models and data, such as `100Gi`.")
    env: Environment | None = Field(
        None, description="Environment variables, but no credentials. A stage's own are added to these."
    )
    pending_timeout: Duration | None = Field(
        None, description="How long a pod may take to be scheduled and to pull its image. Default: `30m`."
    )
    timeout: Duration | None = Field(
        None, description="For one attempt: seconds, or such as `90m` or `6h`. Default: `24h`."
    )
    node_selector: dict[Label, Label] | None = Field(None, description="Labels that the node must have.")
    tolerations: list[Toleration] | None = Field(None, description="As in a Kubernetes pod.")


class Platform(Pod):
    image: Image = Field(description="Built from `images/`.")
    gpus: int = Field(
        0, ge=0, description="For each training stage, one process each. Other stages with a model get one."
    )
    nodes: int = Field(1, ge=1, description="Pods for each training stage. Each gets `gpus`, `cpu` and `memory`.")
    stages: dict[str, Pod] = Field({}, description="Any of the keys above, for one stage.")
    gpu_resource: Label = Field("nvidia.com/gpu", description="The name that nodes offer GPUs under.")
    secret: ObjectName | None = Field(None, description="The Secret with the pods' credentials.")
    service_account: ObjectName = Field("trimtab", description="The pods run as this.")
    image_pull_secrets: list[ObjectName] = Field([], description="For a private registry.")
    retries: int = Field(3, ge=0, description="New pods for a stage, after a lost pod or node or a transient error.")
    schedule: Annotated[str, AfterValidator(_cron_line)] | None = Field(None, description="A cron line of five fields.")
    timezone: Annotated[str, AfterValidator(_time_zone)] = Field("UTC", description="The schedule's.")
    webhook: Annotated[str, Field(pattern=r"^https?://")] | None = Field(
        None, description="Outcomes are posted here. It is compiled in, so put a secret URL in `TRIMTAB_WEBHOOK`."
    )

    def nodes_for(self, stage: str) -> int:
        """Return how many pods share the work of a training stage."""
        return self.stages.get(stage, self).nodes or self.nodes

    def pending_timeout_for(self, step: str) -> int:
        return self.stages.get(step, self).pending_timeout or self.pending_timeout or PENDING_TIMEOUT

    def longest_run(self, steps: Iterable[str]) -> int:
        """Return the seconds that these steps can take, if every attempt uses up all its limits."""
        total = 0
        for step in steps:
            running = self.stages.get(step, self).timeout or self.timeout or TIMEOUT
            total += (self.retries + 1) * (self.pending_timeout_for(step) + running + LONGEST_BACKOFF)
        return total

"""Writes the tables of config.md from the config's schema. `make pipeline` runs it."""

import json
from pathlib import Path

from trimtab.config.registry import METHODS
from trimtab.config.schema import DEFAULT_METHOD, Config

PAGE, MARK = Path(__file__).with_name("config.md"), "<!-- `make pipeline` writes the rest. -->\n"
SCHEMA = Config.model_json_schema()
SECTIONS = {
    "data": "Data",
    "data.validation": "Validation",
    "data.ROLE[]": "Source",
    "environment": "EnvironmentSettings",
    "sft": "SFTSettings",
    "label": "Label",
    "reward": "Reward",
    "normalize": "Normalize",
    "cache": "Cache",
    "generation": "Generation",
    "monitor": "MonitorSettings",
    "evaluate": "Evaluate",
    "evaluate.suites.NAME": "Suite",
    "promote": "Promote",
    "retention": "Retention",
    "platform": "Platform",
    "policy.constraints": "ConstraintSpec",
}


def table(title, section, without=()):
    lines = [f"\n## {title}\n", "| Key | Default | Meaning |", "| --- | --- | --- |"]
    for key, spec in section["properties"].items():
        if "description" in spec and (key, spec) not in without:
            default = "" if spec.get("default") is None else f"`{json.dumps(spec['default'])}`"
            default = "[planned](plan.md)" if spec.get("planned") else default
            choices = f" One of {', '.join(f'`{each}`' for each in spec['enum'])}." if "enum" in spec else ""
            required = key in section.get("required", ())
            lines.append(f"| `{key}` | {'required' if required else default} | {spec['description']}{choices} |")
    return "\n".join(lines) + "\n"


def page():
    sections = SCHEMA["$defs"]
    tables = [table("Top level", SCHEMA), *(table(f"`{key}`", sections[name]) for key, name in SECTIONS.items())]
    methods = {method: sections[path.partition(":")[2]] for method, path in METHODS.items()}
    common = [
        row
        for row in methods[DEFAULT_METHOD]["properties"].items()
        if all(row in m["properties"].items() for m in methods.values())
    ]
    tables += [table("`policy`, with any method", {"properties": dict(common)})]
    tables += [table(f"`policy`, with `method` {method}", section, common) for method, section in methods.items()]
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(page())

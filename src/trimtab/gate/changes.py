"""Record what a version was made with, so that a later verdict can name what has changed since."""

from collections.abc import Mapping

from trimtab import __version__
from trimtab.gate.candidate import Candidate
from trimtab.store.hashing import digest

TAG = "trimtab.made_with."
RELEASE = "trimtab.code_version"  # digests of settings can be compared only within one release
SUBJECTS = {
    "model": "the base model",
    "reward": "the reward",
    "judge": "the judge",
    "generation": "the generation settings",
    "tuning": "the tuning settings",
    "data": "the data",
}


def made_with(run: Candidate) -> dict[str, str]:
    """Return the tags for a version: a digest of each subject, by the content of its files and not their names."""
    values = run.hashed_settings
    trained = run.inputs.get("train-reward")
    subjects = {
        "model": values["model"],
        "reward": trained.manifest.key if trained else values["reward"]["scorer"],
        "judge": values["evaluate"]["judge"],
        "generation": values["generation"],
        "tuning": [values.get(section) for section in ("policy", "sft", "normalize", "seed")],
        "data": [values["data"], values["label"]],
    }
    return {TAG + subject: digest(value)[:16] for subject, value in subjects.items()} | {RELEASE: __version__}


def changes_since(champion: Mapping[str, str], challenger: Mapping[str, str]) -> str:
    """Say in a sentence how two versions' tags differ."""
    if champion.get(RELEASE) != challenger[RELEASE]:
        return "Another release of trimtab made the champion, so what else has changed since is not known."
    changed = [words for subject, words in SUBJECTS.items() if champion[TAG + subject] != challenger[TAG + subject]]
    return f"Changed since the champion was made: {', '.join(changed) or 'nothing'}."

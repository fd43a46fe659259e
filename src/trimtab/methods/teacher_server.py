"""A teacher behind vLLM's completions API, which returns the log-probabilities of a prompt's tokens."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import Field

from trimtab.config.locations import Text, Url
from trimtab.errors import InputError
from trimtab.scorers.remote import RemoteSpec, Server

if TYPE_CHECKING:
    import torch

    from trimtab.data.codec import Codec
    from trimtab.data.content import Prompt
    from trimtab.models.policy import Trajectories
    from trimtab.rollouts.source import Rollouts, RolloutSource


class TeacherServer(RemoteSpec):
    llm: Url
    model: Text | None = Field(None, description="Its name on that server.")

    def load(self, context: Any) -> "RemoteTeacher":
        base = urlsplit(self.llm)
        path = base.path.rstrip("/").removesuffix("/completions") + "/completions"
        return RemoteTeacher(Server(base._replace(path=path).geturl(), self.key_env, self), self.model)


class RemoteTeacher:
    def __init__(self, server: Server, model: str | None) -> None:
        self.server, self.defaults = server, {"model": model} if model else {}

    def check(self, student: "Codec") -> None:
        """The server's ids for a text that has the student's special tokens must be the student's."""
        from trimtab.methods.teachers import OTHER_TOKENIZER, PROBE

        text = student.spelled(student.encode(student.as_read(PROBE), " Yes."))
        [places] = self._prompt_logprobs([text])
        ids = student.ids(text)
        if len(places) != len(ids) or any(
            str(id_) not in place for id_, place in zip(ids[1:], places[1:], strict=True)
        ):
            raise InputError(OTHER_TOKENIZER)

    def logp(self, trajectories: "Trajectories") -> "torch.Tensor":
        import torch

        from trimtab.data.batching import pad_to_mask
        from trimtab.distributed import ranks

        rows = list(zip(trajectories.prompts, trajectories.ids(), strict=True))
        own = rows[ranks.rank :: ranks.world_size]
        answers = self._prompt_logprobs([prompt.ids + ids for prompt, ids in own])
        try:
            found = [
                [float(place[str(id_)]["logprob"]) for id_, place in zip(ids, places[len(prompt.ids) :], strict=True)]
                for (prompt, ids), places in zip(own, answers, strict=True)
            ]
        except (KeyError, TypeError, ValueError):
            raise self._unreadable() from None
        shares = ranks.all_gather(found)
        values = [value for row in range(len(rows)) for value in shares[row % len(shares)][row // len(shares)]]
        mask = trajectories.mask
        return pad_to_mask(torch.tensor(values, device=mask.device), mask) * trajectories.sampled

    def sample(self, source: "RolloutSource", prompts: Sequence["Prompt"], rng: "torch.Generator") -> "Rollouts | None":
        """Only their texts and lengths are known. A server cannot take part in an environment."""
        import torch

        from trimtab.data.batching import pad
        from trimtab.models.hardware import best_device
        from trimtab.rollouts.source import Rollouts
        from trimtab.sampling.sampler import Samples

        if source.environment:
            return None
        generation, seeds = source.generation, torch.randint(2**31, (len(prompts),), generator=rng).tolist()
        how: dict[str, Any] = {"max_tokens": generation.max_new_tokens, "temperature": 1, "return_token_ids": True}
        how |= {"stop": generation.stop, "include_stop_str_in_output": True} if generation.stop else {}
        choices = self._choices([how | {"prompt": p.ids, "seed": seed} for p, seed in zip(prompts, seeds, strict=True)])
        if not all(choice.get("token_ids") for choice in choices):
            return None
        tokens, mask = pad([choice["token_ids"] for choice in choices], best_device())
        endings: list[Any] = ["cut off" if each.get("finish_reason") == "length" else "finished" for each in choices]
        texts, zeros = [choice["text"] for choice in choices], torch.zeros_like(tokens, dtype=torch.float32)
        return Rollouts.unscored(Samples(list(prompts), tokens, mask, texts, endings, zeros, zeros))

    def _prompt_logprobs(self, prompts: Sequence[str | list[int]]) -> list[list[Any]]:
        how = {"max_tokens": 1, "prompt_logprobs": 0, "add_special_tokens": False}
        found = [each.get("prompt_logprobs") for each in self._choices([how | {"prompt": each} for each in prompts])]
        if not all(isinstance(places, list) for places in found):
            raise self._unreadable()
        return found

    def _choices(self, bodies: list[dict[str, Any]]) -> list[Any]:
        replies = self.server.post_all([self.defaults | body for body in bodies])
        choices = []
        for reply in replies:
            match reply.json:
                case {"choices": [dict(choice)]}:
                    choices.append(choice)
                case _:
                    raise InputError(f"{self.server.account_of(reply)} Check that it can read data.max_length tokens.")
        return choices

    def _unreadable(self) -> InputError:
        return InputError(
            f"policy.teacher: {self.server.url} does not return `prompt_logprobs` for the tokens that it is sent. "
            "Serve the teacher with vLLM, or name the model itself."
        )

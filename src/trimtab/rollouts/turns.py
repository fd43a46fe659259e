"""Let a policy and an environment take turns. Sampled tokens are kept as they are, and never tokenised again.

All open conversations are sampled together. A turn's calls start as soon as it ends, while the others are still being
sampled. The next turn waits for them all, so nothing depends on which returns first.
"""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from trimtab.data.batching import pad, pad_to_mask
from trimtab.data.content import Message, Messages, Prompt, as_message, clipped, fill_template
from trimtab.data.episodes import Episode
from trimtab.data.observations import Observer
from trimtab.data.tool_calls import CallReader, Malformed
from trimtab.data.truncation import fit_prompts
from trimtab.distributed import ranks
from trimtab.distributed.sharding import gathered_weights
from trimtab.models.policy import Policy
from trimtab.rollouts.environment import Environment, Reply, Session
from trimtab.rollouts.servers import ServerFull
from trimtab.rollouts.toolbox import Opening
from trimtab.sampling.sampler import Dialogue, Ending, Samples, sample

SHORTEST_RESULT = 64  # characters


@dataclass
class Conversation:
    prompt: Prompt  # as its row has it, with the ids that the model read
    episode: Episode
    ids: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    logp: list[float] = field(default_factory=list)  # of the sampled tokens alone, as are the values
    values: list[float] = field(default_factory=list)
    text: str = ""  # of the model's last turn
    ending: Ending | None = None

    @property
    def context(self) -> list[int]:
        return self.prompt.ids + self.ids

    def extend(self, ids: list[int], sampled: bool) -> None:
        self.ids += ids
        self.sampled += [sampled] * len(ids)


def converse(
    policy: Policy, environment: Environment, prompts: Sequence[Prompt], seeds: Sequence[int], rng: torch.Generator
) -> Samples:
    """Return one conversation for each prompt. Its seed decides whatever the environment draws at random."""
    environment.check(policy.codec, policy.generation.max_new_tokens)
    done: list[Conversation] = []
    with gathered_weights(policy):
        while len(done) < len(prompts):
            rows = slice(len(done), len(done) + environment.concurrency)
            done += Round(policy, environment, len(prompts[rows])).play(prompts[rows], seeds[rows], rng)
    tokens, mask = pad([each.ids for each in done], policy.device)
    sampled = pad([each.sampled for each in done], policy.device)[0].bool()
    logp, values = (
        pad_to_mask(policy.value_head.weight.new_tensor([x for each in done for x in getattr(each, name)]), sampled)
        for name in ("logp", "values")
    )
    return Samples(
        [each.prompt for each in done],
        tokens,
        mask,
        texts=[each.text if each.episode.has_answer else "" for each in done],
        endings=[each.ending or "turn limit" for each in done],
        logp=logp,
        values=values,
        sampled=sampled,
        episodes=[each.episode for each in done],
    )


class Round:
    """Conversations that are open at once. Every rank holds them all, and runs the sessions of its own share."""

    def __init__(self, policy: Policy, environment: Environment, count: int) -> None:
        self.policy, self.codec, self.environment = policy, policy.codec, environment
        self.reader, self.observer = CallReader(policy.codec), Observer(policy.codec)
        self.room = environment.room(policy.codec, policy.generation.max_new_tokens)
        own = [row for row in range(count) if row * ranks.world_size // count == ranks.rank]
        self.sessions = dict(zip(own, environment.sessions, strict=False))
        self.pending: dict[int, Future[Any]] = {}
        self.dialogue = Dialogue()

    def play(self, prompts: Sequence[Prompt], seeds: Sequence[int], rng: torch.Generator) -> list[Conversation]:
        """Return no conversation if a server had too few sessions for them. The next round is then smaller."""
        try:
            for row, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
                self._start(row, _opened, prompt, seed)
            openings = self._results()
            if full := next((each for each in openings.values() if isinstance(each, ServerFull)), None):
                return self._give_way(full, len(prompts))
            self.conversations = self._begin(prompts, openings)
            for turn in range(self.environment.settings.max_turns, 0, -1):
                if rows := [row for row, each in enumerate(self.conversations) if not each.ending]:
                    self._take_turn(rows, rng, is_last=turn == 1)
            for row, outcome in self._close().items():
                self.conversations[row].episode.reward, self.conversations[row].episode.instance = outcome
            return self.conversations
        finally:
            wait(self.pending.values())  # after a fault, so that no call runs on into the next attempt

    def _begin(self, prompts: Sequence[Prompt], openings: dict[int, Opening]) -> list[Conversation]:
        episodes, limit = [], self.policy.generation.max_new_tokens
        for row, prompt in enumerate(prompts):
            content = fill_template(self.codec.template, prompt.content)
            given = [{"role": "user", "content": content}] if isinstance(content, str) else content
            *before, last = ({key: value for key, value in each.items() if key != "tools"} for each in given)
            last["content"] += self.observer.defused(openings[row].observation)
            tools = json.loads(self.observer.defused(json.dumps(openings[row].tools, ensure_ascii=False)))
            episodes.append(Episode([*before, last], tools, limit))
        read = fit_prompts(self.codec, [self.codec.prompt(each.before_answer) for each in episodes], self.room, "Tools")
        return [
            Conversation(replace(prompt, ids=shown.ids), episode)
            for prompt, shown, episode in zip(prompts, read, episodes, strict=True)
        ]

    def _take_turn(self, rows: list[int], rng: torch.Generator, is_last: bool) -> None:
        answered: set[int] = set()

        def answer(place: int, ids: list[int]) -> None:
            if place not in answered:
                answered.add(place)
                self._answer(rows[place], ids, is_last)

        self.dialogue.on_end = answer
        contexts = [Prompt(self.conversations[row].episode.prompt, self.conversations[row].context) for row in rows]
        turns = sample(self.policy, contexts, rng, self.dialogue)
        for place, (ids, logp, values) in enumerate(zip(turns.ids(), turns.logp, turns.values, strict=True)):
            answer(place, ids)
            conversation = self.conversations[rows[place]]
            conversation.extend(ids, sampled=True)
            conversation.logp += logp[: len(ids)].tolist()
            conversation.values += values[: len(ids)].tolist()
        for row, reply in self._results().items():
            self._observe(self.conversations[row], reply, is_last)

    def _answer(self, row: int, ids: list[int], is_last: bool) -> None:
        """Read the model's turn, and set the environment to work on it."""
        conversation = self.conversations[row]
        episode, conversation.text = conversation.episode, self.codec.decode(conversation.episode.prompt, ids)
        turn, is_whole, is_malformed = as_message(conversation.text), ids[-1] in self.policy.end_tokens, False
        if is_whole and episode.tools:
            try:
                turn = self.reader.read(conversation.context, ids, episode.tools)
            except Malformed:
                is_malformed = True
        episode.turns.append(turn)
        episode.turn_tokens.append(len(ids))
        episode.calls += len(turn.get("tool_calls", ())) + is_malformed
        if is_whole:
            self._start(row, Session.respond, episode.messages, is_malformed, not is_last)
        else:
            conversation.ending = "cut off"

    def _observe(self, conversation: Conversation, reply: Reply, is_last: bool) -> None:
        messages, ids = [self._defused(each) for each in reply.messages], None
        if reply.done or not messages:
            conversation.ending = "done" if reply.done else "finished"
        elif not is_last:
            messages, ids = self._fitted(messages, self.room - len(conversation.context))
            conversation.ending = None if ids else "out of room"
        conversation.extend(ids or [], sampled=False)
        conversation.episode.turns += messages
        conversation.episode.errors += reply.errors

    def _defused(self, message: Message) -> Message:
        return {key: self.observer.defused(text) for key, text in message.items()}

    def _fitted(self, messages: Messages, room: int) -> tuple[Messages, list[int] | None]:
        """Return the messages with their tokens, shortened if need be to fit, or else with none."""
        limit = max(len(each["content"]) for each in messages)
        shown = messages
        while len(ids := self.observer.ids(shown)) > room:
            if (limit := limit // 2) < SHORTEST_RESULT:
                return messages, None
            shown = [each | {"content": clipped(each["content"], limit)} for each in messages]
        return shown, ids

    def _give_way(self, full: ServerFull, wanted: int) -> list[Conversation]:
        self._close()
        if wanted <= full.args[0]:
            raise full
        self.environment.concurrency = full.args[0]
        return []

    def _close(self) -> dict[int, Any]:
        for row in self.sessions:
            self._start(row, Session.close)
        return self._results()

    def _start(self, row: int, method: Callable[..., Any], *arguments: Any) -> None:
        if row in self.sessions:
            self.pending[row] = self.environment.threads.submit(method, self.sessions[row], *arguments)

    def _results(self) -> dict[int, Any]:
        """Wait for all that was started, on every rank."""
        own = {row: self.pending[row].result() for row in sorted(self.pending)}
        self.pending = {}
        return {row: result for share in ranks.all_gather(own) for row, result in share.items()}


def _opened(session: Session, prompt: Prompt, seed: int) -> Opening | ServerFull:
    try:
        return session.open(prompt, seed)
    except ServerFull as full:
        return full

"""Episodes with tools and environments. Each goes on at its own pace, and appends to its own tokens."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from filterloop import plugins
from filterloop.data.prompts.chat_template import common_length
from filterloop.data.prompts.codec import PromptCodec
from filterloop.data.prompts.turns import TurnCodec
from filterloop.engines.protocol import Completion, Reported
from filterloop.errors import BadInput
from filterloop.records.jobs import RolloutJob
from filterloop.records.rollouts import FinishReason, GroupRequest, derive_seed
from filterloop.records.samples import Message, Prompt, Sample, with_observation
from filterloop.rewards.answers.tags import without_reasoning
from filterloop.rewards.attempts import Attempt, TrainerState, Transcript
from filterloop.rewards.grader import Grader
from filterloop.rollouts.episodes import Episode, Generation, Turn
from filterloop.rollouts.groups import Outcome, Trajectory, UngradedGroup
from filterloop.tools.host import ToolDown, failed_call
from filterloop.tools.toolbox import Session, Toolbox

_Reply = tuple[Completion, Reported, Attempt]


class MultiTurn:
    def __init__(self, job: RolloutJob, codec: PromptCodec, grader: Grader) -> None:
        self._grader = grader
        self.job = job
        self.codec = codec
        self.turns = TurnCodec(codec)
        self.toolbox = Toolbox(job.config)

    def group(self, request: GroupRequest, state: TrainerState) -> Episode[UngradedGroup]:
        if request.sample.tools:
            self.turns.expect_calls()
        plain = self.codec.prompt(request.sample)
        with ExitStack() as sessions:
            episodes = [
                _Episode(self, request, index, sessions.enter_context(self.toolbox.session()), plain)
                for index in range(request.rollouts)
            ]
            yield [episode.begin() for episode in episodes]
            by_prompt: dict[str, list[_Episode]] = {}
            for episode in episodes if not any(episode.error for episode in episodes) else ():
                by_prompt.setdefault(episode.observation, []).append(episode)
            yield list(map(_from_one_prompt, by_prompt.values()))
            group = _gathered(request, episodes)
            # A reward may look at an environment's files, so none is reset for another episode before this.
            for calls in self._grader.submit(*group.to_grade(state)):
                group.values.append([])
                for call in calls:
                    group.values[-1] += yield call
        return group


def _gathered(request: GroupRequest, episodes: list["_Episode"]) -> UngradedGroup:
    # If only the episodes that met an outage were left out, those that never call the tool would make the sample look
    # hard, and would be all that the model learns from.
    error = next((episode.error for episode in episodes if episode.error), None)
    shared, first = common_length([episode.prompt.tokens for episode in episodes]), episodes[0].prompt
    outcomes = [episode.outcome(shared, error) for episode in episodes]
    return UngradedGroup(request, replace(first, tokens=first.tokens[:shared]), outcomes)


def _from_one_prompt(episodes: list["_Episode"]) -> Episode[None]:
    """The first turns are one request, so that the engine computes their prompt once."""
    made: Generation = yield episodes[0].next_turn(len(episodes))
    replies = zip(made.completions, made.reports, made.attempts, strict=True)
    yield [episode.play(reply) for episode, reply in zip(episodes, replies, strict=True)]


@dataclass
class _Tokens:
    """The tokens after an episode's prompt."""

    ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    has_logprobs: bool = False
    surprisal: float = 0.0

    def append(self, ids: list[int], logprobs: list[float] | None = None, *, is_sampled: bool) -> None:
        self.ids += ids
        self.mask += [is_sampled] * len(ids)
        self.logprobs += logprobs or [0.0] * len(ids)
        self.has_logprobs |= logprobs is not None

    def trajectory(self, after: list[int]) -> Trajectory:
        logprobs = [0.0] * len(after) + self.logprobs if self.has_logprobs else None
        return Trajectory(after + self.ids, logprobs, [False] * len(after) + self.mask, self.surprisal)


class _Episode:
    def __init__(self, source: MultiTurn, request: GroupRequest, index: int, session: Session, prompt: Prompt) -> None:
        self._source = source
        self._config = source.job.config
        self._request = request
        self._seed = derive_seed(request.seed, "episode", index)
        self._session = session
        self._is_game = False
        self._tokens = _Tokens()
        self._messages: list[Message] = []
        self._last = Attempt("", [])
        self._finish_reason: FinishReason = "stop"
        self._turns = self._sampled = self._calls = self._failed_calls = 0
        self._reward: float | None = None
        self._snapshot: bytes | None = None
        self._listed_results: dict[int, bytes] = {}
        self.observation = ""
        self.error: str | None = None
        self.prompt = prompt
        self._context = prompt
        """What has come since the policy's last turn: first the prompt, then each answer."""

    def begin(self) -> Episode[None]:
        if not self._config.environment:
            return
        try:
            self.observation, self._is_game = yield self._session.reset(self._request.sample, self._seed)
            self.prompt = self._context = self._observed_prompt() if self.observation else self.prompt
        except (ToolDown, ValueError) as error:
            self.error = str(error)

    def next_turn(self, rollouts: int = 1) -> Turn:
        changes = {
            "sample": self._sample,
            "rollouts": rollouts,
            "seed": derive_seed(self._seed, "turn", self._turns),
            "sampling": self._request.sampling.model_copy(update={"max_tokens": self._tokens_left}),
        }
        prompt = replace(self.prompt, tokens=self.prompt.tokens + self._tokens.ids, opening=self._context.opening)
        return Turn(self._request.model_copy(update=changes), prompt, tuple(self._messages))

    def play(self, reply: _Reply) -> Episode[None]:
        try:
            while (yield from self._take_turn(*reply)):
                made: Generation = yield self.next_turn()
                reply = made.completions[0], made.reports[0], made.attempts[0]
            if self._config.environment and not self.error:
                is_read = any(plugins.is_reference(part.name) for part in self._config.reward)
                self._reward, self._snapshot = yield self._session.finish(wants_snapshot=is_read)
        except ToolDown as error:
            self.error = str(error)

    def outcome(self, shared_tokens: int, error: str | None) -> Outcome:
        is_forfeit = self._is_game and self._finish_reason == "length"
        transcript = Transcript(
            self._messages, self.observation, self._reward, self._snapshot, self._listed_results, is_forfeit
        )
        is_cut_off = self._finish_reason != "stop"
        columns = transcript.columns() | {
            "tool_calls": self._calls,
            "failed_calls": self._failed_calls,
            "observation_tokens": self._tokens.mask.count(False),
        }
        return Outcome(
            replace(self._last, token_ids=self._tokens.ids, is_cut_off=is_cut_off, transcript=transcript),
            self._tokens.trajectory(after=self.prompt.tokens[shared_tokens:]),
            self._finish_reason,
            len(self.prompt.tokens),
            self._sampled,
            error,
            columns,
        )

    @property
    def _sample(self) -> Sample:
        return with_observation(self._request.sample, self.observation)

    @property
    def _tokens_left(self) -> int:
        return self._request.sampling.max_tokens - len(self._tokens.ids)

    def _observed_prompt(self) -> Prompt:
        if "{prompt}" not in self._config.prompt.template:
            raise BadInput(
                "prompt.template lacks {prompt}, so the model would not see what the environment's reset says."
            )
        prompt, limit = self._source.codec.prompt(self._sample), self._source.job.longest_prompt_tokens
        if len(prompt.tokens) > limit:
            raise ValueError(
                f"with what reset returns, the prompt has more than {limit} tokens; raise prompt.max_tokens"
            )
        return prompt

    def _take_turn(self, completion: Completion, report: Reported, attempt: Attempt) -> Episode[bool]:
        """Note the policy's turn, and get what answers it. Return whether the episode goes on."""
        self._tokens.append(completion.token_ids, completion.logprobs, is_sampled=True)
        self._tokens.surprisal += completion.surprisal
        self._turns, self._sampled, self.error = self._turns + 1, self._sampled + report.tokens, report.error
        message, malformed = self._read(completion, report, attempt)
        self._messages.append(message)
        is_calling = bool(malformed or message.get("tool_calls"))
        # A number in a call's arguments is no answer, and nor is what the model said on its way to the call.
        self._last = Attempt(message["content"], []) if is_calling else attempt
        vision = self._source.codec.vision
        # A medium's token in the middle of a sequence would stand for a picture that is not there.
        if report.error or (vision and vision.media_tokens.intersection(completion.token_ids[-1:])):
            return self._end("length" if is_calling else "stop")
        was_interrupted = not is_calling and self._source.turns.ends_at_a_result(completion.token_ids)
        if report.finish_reason == "length" or was_interrupted or (is_calling and self._tokens_left <= 0):
            return self._end("length")
        if is_calling:
            if self._turns == self._config.max_turns:
                return self._end("max_turns")
            answers = yield from self._results(message, malformed)
        elif self._is_game:
            observation, is_over = yield self._session.step(without_reasoning(attempt.turn).strip())
            answers = [{"role": "user", "content": observation}]
            if is_over or self._turns == self._config.max_turns:
                return self._end("stop" if is_over else "max_turns")
        else:
            return False
        return self._go_on(completion.token_ids, answers)

    def _read(self, completion: Completion, report: Reported, attempt: Attempt) -> tuple[Message, str | None]:
        """Return the turn as a message, and what is wrong with its calls."""
        plain: Message = {"role": "assistant", "content": report.text}
        if not (tools := self._request.sample.tools):
            return plain | {"content": attempt.turn}, None
        try:
            return self._source.turns.parse(self._context.tokens, completion.token_ids, report.text, tools), None
        except ValueError as error:
            return plain, str(error)

    def _results(self, message: Message, malformed: str | None) -> Episode[list[Message]]:
        results = [("unknown", failed_call(malformed))] if malformed else []
        offered = {tool["function"]["name"] for tool in self._request.sample.tools or ()}
        for number, call in enumerate(message.get("tool_calls") or ()):
            name = call["function"]["name"]
            if name in offered:
                seed = derive_seed(self._seed, "call", self._turns, number)
                result = yield self._session.call(name, call["function"]["arguments"], seed)
            else:
                result = failed_call(f"Tool {name} not found.")
            results.append((name, result))
        listed = ((len(self._messages) + place, result.listed) for place, (_, result) in enumerate(results))
        self._listed_results |= {place: state for place, state in listed if state}
        self._calls += len(results)
        self._failed_calls += sum(result.has_failed for _, result in results)
        return [{"role": "tool", "name": name, "content": result.text} for name, result in results]

    def _go_on(self, turn: list[int], answers: list[Message]) -> bool:
        try:
            context = self._source.turns.answering(turn, answers)
        except ValueError as error:
            raise ToolDown(f"an answer cannot be shown to the model: {error}") from None
        if len(context.tokens) >= self._tokens_left:
            return self._end("length")
        self._tokens.append(context.tokens, is_sampled=False)
        self._messages += answers
        self._context = context
        return True

    def _end(self, reason: FinishReason) -> bool:
        self._finish_reason = reason
        return False

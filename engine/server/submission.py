"""From a request's body to the jobs that answer it. Runs off the event loop."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from engine.chat import Chat, Constraints, Turn, json_grammar
from engine.chat.infill import InfillRequest, infill_prompt
from engine.chat.prompts import Prompts
from engine.llama.model import Model
from engine.protocol.blocks import root_hash
from engine.protocol.errors import ContextOverflowError, Json, RequestError
from engine.protocol.options import MAX_CHOICES, GenerationOptions
from engine.protocol.tokens import Tokens, common_prefix, fit_prompt, kept_tokens
from engine.sampling.gbnf import Grammar, GrammarProcess
from engine.sampling.reply import Reply
from engine.sampling.sampler import Sampler
from engine.scheduler.job import Job
from engine.worker.worker import Worker

# The GGUF keys under `general.sampling` that set a model's own defaults, and our names for them.
MODEL_DEFAULTS = {
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    "sequence": "samplers",
} | {name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")}
UNSUPPORTED = ("lora", "echo", "suffix")
FIRST_CHECKPOINT_TOKENS = 32
MOST_TOKENS_BETWEEN_CHECKPOINTS = 4096


@dataclass(frozen=True)
class Submission:
    options: GenerationOptions
    jobs: list[Job]
    """`options.n` for each prompt."""
    turn: Turn | None = None


class Submitter:
    def __init__(self, worker: Worker) -> None:
        model = worker.loaded.model
        self.vocabulary = vocabulary = model.vocabulary
        self.template = worker.loaded.settings.chat_template or model.chat_template or ""
        self.defaults = _model_defaults(model)
        self.prompts = Prompts(vocabulary, self.template, worker.sizes.context)
        self.chat = Chat(
            self.template,
            bos=vocabulary.text(vocabulary.bos),
            eos=vocabulary.text(vocabulary.eos),
            special=vocabulary.special_tokens,
        )
        self._worker = worker
        self._gbnf = GrammarProcess(worker.loaded.settings.model)
        self._context = worker.sizes.context

    def prepare_turn(self, body: Json) -> Turn:
        if not self.template:
            message = "This model has no chat template. Give it one with --chat-template-file."
            raise RequestError(message, param="messages")
        match body:
            case {"messages": list(messages)}:  # quoting and rendering megabytes takes seconds too
                contents = [m.get("content") for m in messages if isinstance(m, dict)]
                self.prompts.refuse_if_hopeless(contents, "messages")
        return self.chat.prepare(body, self.prompts.quote)

    def for_chat(self, body: Json, scope: str) -> Submission:
        options = self._options(body)
        turn = self.prepare_turn(body)
        prompt = self.prompts.chat(turn.prompt, scope)
        if len(prompt) >= self._context:
            raise ContextOverflowError(len(prompt), self._context)
        keep = self._kept_for_chat(body, prompt, scope) if options.truncation == "auto" else None
        jobs = self._jobs(prompt, options, scope, keep, turn.grammar, turn.visible)
        return Submission(options, jobs, turn)

    def for_completion(self, body: Json, scope: str) -> Submission:
        options = self._options(body)
        may_truncate = options.truncation == "auto"
        texts = split_prompts(body.get("prompt"))
        if len(texts) * options.n > MAX_CHOICES:
            raise RequestError(f"prompt: at most {MAX_CHOICES} completions at once", param="prompt")
        prompts = [
            self.prompts.completion(text, scope, may_truncate=may_truncate) for text in texts
        ]
        return self._for_prompts(prompts, body, options, scope)

    def for_infill(self, body: Json, scope: str) -> Submission:
        options, whole = self._options(body), self.infill_tokens(body)
        must_cut = options.truncation == "auto" and len(whole) >= self._context
        prompt = self.infill_tokens(body, room=self._context * 3 // 4) if must_cut else whole
        submission = self._for_prompts([prompt], body, options, scope)
        for job in submission.jobs:
            job.stats.truncated = must_cut
        return submission

    def infill_tokens(self, body: Json, room: int | None = None) -> Tokens:
        request = InfillRequest.read(body)
        self.prompts.refuse_if_hopeless(request.texts, "prompt")
        return infill_prompt(self.vocabulary, request, room)

    def next_form(self, body: Json, reply: Json, job: Job, scope: str) -> Job | None:
        """A job for the history as the next turn will render it, if that differs from `job`'s."""
        try:
            renderings = self.chat.next_prompts(body, reply, self.prompts.quote)
            first, second = (self.prompts.chat(text, scope) for text in renderings)
        except RequestError:
            return None
        tokens = first[: common_prefix(first, second)]
        if common_prefix(tokens, job.tokens) >= len(job.tokens) - 1 or len(tokens) >= self._context:
            return None
        return Job(job.root, tokens, is_background=True, checkpoints=self._checkpoints(tokens))

    def _for_prompts(
        self, prompts: list[Tokens], body: Json, options: GenerationOptions, scope: str
    ) -> Submission:
        schema = body.get("json_schema")
        grammar = None if schema is None else json_grammar(schema)
        jobs: list[Job] = []
        for prompt in prompts:
            keep = None
            if options.truncation == "auto":
                keep = kept_tokens(prompt, options.n_keep, self.vocabulary.adds_bos)
            fitted = fit_prompt(prompt, self._context, keep)
            for job in self._jobs(fitted, options, scope, keep, grammar):
                job.choice, job.stats.truncated = len(jobs), len(fitted) < len(prompt)
                jobs.append(job)
        return Submission(options, jobs)

    def _jobs(
        self,
        prompt: Tokens,
        options: GenerationOptions,
        scope: str,
        keep: int | None,
        grammar: str | None,
        visible: frozenset[int] = frozenset(),
    ) -> list[Job]:
        if not len(prompt):
            raise RequestError("prompt: is empty", param="prompt")
        if grammar and options.grammar:
            raise RequestError(
                "grammar: cannot be combined with a schema or tools", param="grammar"
            )
        if options.grammar:
            Grammar(self._gbnf, options.grammar).check()
        constraint = self._constraints.compile(grammar) if grammar else None
        # Past the limit, a reply that never ends would never be stopped by the context.
        max_tokens = options.max_tokens if options.max_tokens >= 0 else self._context
        root = root_hash(self._worker.identity, scope, deterministic=options.deterministic)
        checkpoints = self._checkpoints(prompt)
        jobs = []
        for choice in range(options.n):
            sampler = Sampler(
                self.vocabulary,
                options,
                prompt,
                context=self._context,
                choice=choice,
                constraint=constraint and constraint.copy(),
                grammar=Grammar(self._gbnf, options.grammar) if options.grammar else None,
            )
            job = Job(
                root,
                prompt,
                Reply(self.vocabulary, sampler, options, visible) if max_tokens else None,
                max_tokens,
                choice=choice,
                may_reuse=options.cache_prompt,
                has_reader=options.stream,
                is_deterministic=options.deterministic,
                keep_on_overflow=keep,
                checkpoints=set(checkpoints),
            )
            jobs.append(job)
        return jobs

    def _kept_for_chat(self, body: Json, prompt: Tokens, scope: str) -> int:
        """The length of the system prompt and the tools."""
        messages = body["messages"]
        first = next(
            (i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")), 0
        )
        opening = body | {"messages": [*messages[:first], {"role": "user", "content": "\0"}]}
        return common_prefix(prompt, self.prompts.chat(self.prepare_turn(opening).prompt, scope))

    def _checkpoints(self, prompt: Tokens) -> set[int]:
        """Message boundaries, spaced so that checkpoints cost a few times the blocks at most."""
        footprint = self._worker.footprint
        if not (self._worker.is_stateful and self._worker.tiers.is_enabled):
            return set()
        longest = MOST_TOKENS_BETWEEN_CHECKPOINTS
        spacing = min(longest, footprint.state_bytes // max(1, footprint.cell_bytes) // 4)
        boundaries = self.prompts.boundaries(prompt)
        # The last boundary opens the reply. It serves a retry, and a reply that comes back changed.
        is_chat = bool(boundaries) and boundaries[-1] >= len(prompt) - FIRST_CHECKPOINT_TOKENS
        chosen = {boundaries[-1] if is_chat else len(prompt) - 1}
        next_allowed = FIRST_CHECKPOINT_TOKENS
        for position in sorted({*boundaries, *range(longest, len(prompt), longest)}):
            if position >= next_allowed:
                chosen.add(position)
                next_allowed = position + max(FIRST_CHECKPOINT_TOKENS, spacing)
        return chosen

    def _options(self, body: Json) -> GenerationOptions:
        for field in UNSUPPORTED:
            if body.get(field):
                raise RequestError(f"{field}: the engine does not support it", param=field)
        return GenerationOptions.read(
            self.defaults | {k: v for k, v in body.items() if v is not None}
        )

    @cached_property
    def _constraints(self) -> Constraints:
        vocabulary = self.vocabulary
        return Constraints(
            lambda: [vocabulary.piece(token) for token in range(vocabulary.size)],
            vocabulary.control_tokens,
            sorted(vocabulary.end_tokens),
            lambda data: vocabulary.tokenize(
                data.decode(errors="ignore"), parse_special=False
            ).tolist(),
        )


def split_prompts(prompt: Any, param: str = "prompt") -> list[Any]:
    """A list with no token id of its own is several prompts."""
    if prompt is None:
        raise RequestError(f"{param}: Field required", param=param)
    is_batch = isinstance(prompt, list) and prompt and not any(type(item) is int for item in prompt)
    return [*map(_unwrapped, prompt if is_batch else [prompt])]


def _unwrapped(prompt: Any) -> Any:
    """llama.cpp's form of a prompt that may come with media."""
    if not (isinstance(prompt, dict) and "prompt_string" in prompt):
        return prompt
    if prompt.get("multimodal_data"):
        raise RequestError("prompt: this model reads text only", param="prompt")
    return prompt["prompt_string"]


def _model_defaults(model: Model) -> Json:
    found = {
        ours: model.metadata(f"general.sampling.{key}") for key, ours in MODEL_DEFAULTS.items()
    }
    return {name: value for name, value in found.items() if value is not None}

"""From a request's body to the jobs that answer it. Runs off the event loop."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from engine.chat import Turn, json_grammar
from engine.chat.infill import InfillRequest, infill_prompt
from engine.chat.renderer import Renderer
from engine.core import Task
from engine.llama.model import Model
from engine.protocol.adapters import in_effect
from engine.protocol.blocks import root_hash
from engine.protocol.errors import ContextOverflowError, Json, RequestError
from engine.protocol.options import MAX_CHOICES, GenerationOptions
from engine.protocol.tokens import Tokens, common_prefix, fit_prompt, kept_tokens
from engine.sampling.gbnf import Grammar, GrammarProcesses
from engine.sampling.reply import Reply, Structure
from engine.sampling.sampler import Sampler, biases_of
from engine.scheduler.job import Job
from engine.worker.structures import Structures
from engine.worker.worker import Worker

# The GGUF keys under `general.sampling` that set a model's own defaults, and our names for them.
MODEL_DEFAULTS = {
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    "sequence": "samplers",
} | {name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")}
UNSUPPORTED = ("echo", "suffix")
# llama.cpp adds adapters up in the order of their addresses' hashes, which is fixed only for two.
MOST_DETERMINISTIC_ADAPTERS = 2
FIRST_CHECKPOINT_TOKENS = 32
MOST_TOKENS_BETWEEN_CHECKPOINTS = 4096


@dataclass(frozen=True)
class Submission:
    options: GenerationOptions
    tasks: list[Task]
    """`options.n` for each prompt."""
    turn: Turn | None = None

    def on_behalf_of(self, user: str) -> "Submission":
        tasks = [task._replace(job=replace(task.job, user=user)) for task in self.tasks]
        return replace(self, tasks=tasks)

    def pinning_its_slot(self, name: str) -> "Submission":
        first, *others = self.tasks
        pinning = first._replace(job=replace(first.job, pins_slot=name))
        return replace(self, tasks=[pinning, *others])


class Submitter:
    def __init__(self, worker: Worker) -> None:
        model, settings = worker.loaded.model, worker.loaded.settings
        template = settings.chat_template or model.chat_template or ""
        self.vocabulary = model.vocabulary
        self.defaults = _model_defaults(model)
        self.renderer = Renderer(template, model.vocabulary, worker.sizes.context)
        self.prompts = self.renderer.prompts
        self._structures = Structures(model.vocabulary)
        self._worker = worker
        self._gbnf = GrammarProcesses(settings.model)
        self._context = worker.sizes.context

    def for_chat(self, body: Json, scope: str) -> Submission:
        options, turn = self._options(body), self.renderer.turn(body, scope)
        prompt = self.prompts.chat(turn.prompt, scope)
        if len(prompt) >= self._context:
            raise ContextOverflowError(len(prompt), self._context)
        job = self._job(prompt, body, options, scope)
        if options.truncation == "auto" and len(prompt) + job.max_tokens > self._context:
            job = replace(job, keep_on_overflow=self.renderer.system_length(body, prompt, scope))
        # A client's own grammar has the last word.
        is_free = not (turn.grammar or options.grammar)
        structure = self._structures.for_turn(turn, scope, watches_calls=is_free)
        return Submission(options, self._choices([job], options, turn.grammar, structure), turn)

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
        return self._for_prompts([prompt], body, options, scope, is_cut=must_cut)

    def infill_tokens(self, body: Json, room: int | None = None) -> Tokens:
        request = InfillRequest.read(body)
        self.prompts.refuse_if_hopeless(request.texts, "prompt")
        return infill_prompt(self.vocabulary, request, room)

    def next_turn(self, body: Json, turn: Turn, reply: Json, job: Job, scope: str) -> Job | None:
        """A job for the history as the next turn will send it, if that differs from `job`'s."""
        try:
            tokens = self.renderer.next_history(body, turn, reply, scope)
        except RequestError:
            return None
        if common_prefix(tokens, job.tokens) >= len(job.tokens) - 1 or len(tokens) >= self._context:
            return None
        checkpoints = self._checkpoints(tokens)
        return Job(
            job.root, tokens, adapters=job.adapters, is_background=True, checkpoints=checkpoints
        )

    def _for_prompts(
        self,
        prompts: list[Tokens],
        body: Json,
        options: GenerationOptions,
        scope: str,
        *,
        is_cut: bool = False,
    ) -> Submission:
        schema = body.get("json_schema")
        grammar = None if schema is None else json_grammar(schema)
        jobs: list[Job] = []
        for prompt in prompts:
            keep = None
            if options.truncation == "auto":
                keep = kept_tokens(prompt, options.n_keep, self.vocabulary.adds_bos)
            job = self._job(fit_prompt(prompt, self._context, keep), body, options, scope)
            is_shorter = is_cut or len(job.prompt) < len(prompt)
            jobs.append(replace(job, keep_on_overflow=keep, is_cut=is_shorter))
        return Submission(options, self._choices(jobs, options, grammar))

    def _job(self, prompt: Tokens, body: Json, options: GenerationOptions, scope: str) -> Job:
        if not len(prompt):
            raise RequestError("prompt: is empty", param="prompt")
        loaded = self._worker.adapters.defaults
        adapters = in_effect(loaded, body)
        if options.deterministic and len(adapters) > MOST_DETERMINISTIC_ADAPTERS:
            message = f"deterministic: at most {MOST_DETERMINISTIC_ADAPTERS} adapters at once"
            raise RequestError(message, param="deterministic")
        return Job(
            root_hash(self._worker.identity, scope, body, loaded),
            prompt,
            # Past the limit, a reply that never ends would never be stopped by the context.
            options.max_tokens if options.max_tokens >= 0 else self._context,
            adapters=adapters,
            user=scope,
            may_reuse=options.cache_prompt,
            has_reader=options.stream,
            is_deterministic=options.deterministic,
            checkpoints=self._checkpoints(prompt),
        )

    def _choices(
        self,
        jobs: list[Job],
        options: GenerationOptions,
        grammar: str | None,
        make_structure: Callable[[], Structure] = Structure,
    ) -> list[Task]:
        if grammar and options.grammar:
            raise RequestError(
                "grammar: cannot be combined with a schema or tools", param="grammar"
            )
        if options.grammar:
            Grammar(self._gbnf, options.grammar).check()
        constraint = self._structures.constraints.compile(grammar) if grammar else None
        biases = biases_of(self.vocabulary, options)

        def task(number: int) -> Task:
            first, choice = jobs[number // options.n], number % options.n
            structure = make_structure()
            sampler = Sampler(
                self.vocabulary,
                options,
                first.prompt,
                context=self._context,
                biases=biases,
                choice=choice,
                constraint=constraint or structure.calls,
                grammar=Grammar(self._gbnf, options.grammar) if options.grammar else None,
            )
            job = replace(first, choice=number)
            return Task(job, Reply(self.vocabulary, sampler, options, structure))

        return [*map(task, range(len(jobs) * options.n))]

    def _checkpoints(self, prompt: Tokens) -> frozenset[int]:
        """Message boundaries, spaced so that checkpoints cost a few times the blocks at most."""
        footprint = self._worker.footprint
        if not (self._worker.is_stateful and self._worker.tiers.stores):
            return frozenset()
        longest = MOST_TOKENS_BETWEEN_CHECKPOINTS
        spacing = min(longest, footprint.state_bytes // max(1, footprint.cell_bytes) // 4)
        boundaries = self.prompts.boundaries(prompt)
        # The last boundary opens the reply. It serves a retry, and a reply that comes back changed.
        is_chat = bool(boundaries) and boundaries[-1] >= len(prompt) - FIRST_CHECKPOINT_TOKENS
        chosen = {boundaries[-1] if is_chat else len(prompt) - 1}
        next_allowed = FIRST_CHECKPOINT_TOKENS
        # Without blocks, each checkpoint also costs a snapshot of all that is before it.
        regular = range(longest, len(prompt), longest) if footprint.has_blocks else ()
        for position in sorted({*boundaries, *regular}):
            if position >= next_allowed:
                chosen.add(position)
                gap = spacing if footprint.has_blocks else position
                next_allowed = position + max(FIRST_CHECKPOINT_TOKENS, gap)
        return frozenset(chosen)

    def _options(self, body: Json) -> GenerationOptions:
        for field in UNSUPPORTED:
            if body.get(field):
                raise RequestError(f"{field}: the engine does not support it", param=field)
        return GenerationOptions.read(self.defaults, body)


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

"""Which backends may serve a request: by its model, its user and what it asks for."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from engine.protocol.errors import RequestError
from gateway.auth.keys import User
from gateway.backends.backend import Backend
from gateway.backends.client import BackendError
from gateway.backends.fleet import Fleet, Loader
from gateway.backends.local.model import State
from gateway.config.settings import Settings
from gateway.request.calls import Call


class Registry:
    def __init__(self, settings: Settings, fleet: Fleet) -> None:
        own = {alias: m.name for m in fleet.models.values() for alias in m.settings.alias}
        self._own_aliases = {alias.lower(): name for alias, name in own.items()}
        self._aliases = own | settings.aliases
        self._default = settings.default_model
        self._fleet = fleet

    def of(self, user: User) -> dict[str, list[Backend]]:
        """The backends that the user may use, by model."""
        models: dict[str, list[Backend]] = {}
        for backend in self._fleet.backends:
            if backend.team is None or backend.team == user.team:
                name, size = backend.profile.model, backend.profile.parameters
                if size and any(
                    b.profile.parameters not in (0, size) for b in models.get(name, ())
                ):
                    name = f"{name}-{size}"  # two unrelated files, both called model.gguf, say
                models.setdefault(name, []).append(backend)
        return models

    def resolve(self, user: User, name: object, task: str = "completion") -> str:
        if not isinstance(name, str | None):
            raise RequestError("model: must be a string", param="model")
        models = self.of(user)
        if not models:
            raise RequestError("No backend is available yet.", status=503, retry_after=1)
        if found := self._find(name, models):
            return found
        default = self._find(self._default, models)
        wanted = name or (None if default else self._default)
        if wanted and self._fleet.has_unknown_models(user.team):
            message = f"An upstream has yet to answer, and it may be the one with {wanted[:200]!r}."
            raise RequestError(message, param="model", status=503, retry_after=5)
        able = {m: b[0].capabilities for m, b in models.items() if task in b[0].capabilities}
        if default and (default in able or not able):
            return default
        # A llama-server with --embeddings would chat too, though nobody means it to.
        meant = [m for m in able if task != "completion" or "embedding" not in able[m]]
        choices = meant or list(able) or list(models)
        if len(choices) == 1 or not name:
            return choices[0]
        message = f"model: there is no {name[:200]!r}. The models are: {', '.join(models)}"
        raise RequestError(message, param="model", status=404, code="model_not_found")

    def resolve_call(self, user: User, call: Call) -> str:
        return self.resolve(user, call.body.get("model"), call.task)

    @asynccontextmanager
    async def loaded(self, user: User, call: Call) -> AsyncIterator[None]:
        """Has the call's model loaded, if it is one that comes on demand, and kept meanwhile."""
        while True:
            async with AsyncExitStack() as stack:
                await self._ask_loaders(
                    self.of(user)[model := self.resolve_call(user, call)],
                    lambda loader: stack.enter_async_context(loader.keeping()),
                )
                # Loading it may have shown that another model is the one for this task.
                if call.body.get("model") == model or self.resolve_call(user, call) == model:
                    yield
                    return

    async def reload(self, user: User, model: str) -> None:
        backends = self.of(user).get(model, [])
        if not any(backend.driver.is_loaded and backend.is_up for backend in backends):
            await self._ask_loaders(backends, lambda loader: loader.reload())

    def eligible(self, user: User, model: str, call: Call) -> list[Backend]:
        """Those that can serve the call, whether they are up or not."""
        backends = self.of(user).get(model, [])
        if call.is_deterministic and backends:
            backends = [backend for backend in backends if backend.driver.can_be_deterministic]
            if not backends:
                message = f"deterministic: {model} runs on a server that cannot promise it"
                raise RequestError(message, param="deterministic")
        if len(backends) > 1:
            backends = [
                backend for backend in backends if backend.driver.can_serve(call)
            ] or backends
            media = call.modalities
            backends = [
                b for b in backends if not media & b.driver.template_rules.unread_media
            ] or backends
        backends = [backend for backend in backends if backend.driver.is_loaded] or backends
        refusals = {backend: backend.driver.refusal(user, call) for backend in backends}
        willing = [backend for backend, refusal in refusals.items() if refusal is None]
        if not willing and (refusal := next(iter(refusals.values()), None)):
            raise refusal
        return willing

    def status(self, backends: list[Backend]) -> tuple[State, str]:
        """A model's state, and why it failed if it did."""
        if any(backend.driver.is_loaded for backend in backends):
            return "ready", ""
        local = next(filter(None, map(self._fleet.local_model, backends)), None)
        return (
            (local.state, local.problem * (local.state == "failed")) if local else ("stopped", "")
        )

    def listed(self, user: User) -> dict[str, list[Backend]]:
        """Like `of`, with the aliases too."""
        models = self.of(user)
        aliases = {alias: self._find(alias, models) for alias in self._aliases}
        return models | {alias: models[model] for alias, model in aliases.items() if model}

    async def _ask_loaders(
        self, backends: list[Backend], ask: Callable[[Loader], Awaitable[None]]
    ) -> None:
        """All that have room for the model are asked. One swaps it in only as a last resort."""
        up = [backend for backend in backends if backend.is_up]
        found = dict.fromkeys(map(self._fleet.loader_of, up or backends))
        loaders, has_others = [*filter(None, found)], bool(up) and None in found
        roomy = [loader for loader in loaders if not loader.needs_swap]
        chosen = roomy if roomy or has_others else loaders[:1]
        errors = []
        for loader in chosen:
            try:
                with suppress(BackendError):  # the queue deals with a server that is down
                    await ask(loader)
            except RequestError as error:
                errors.append(error)
        if errors and len(errors) == len(chosen) and not has_others:
            raise errors[0]

    def _find(self, name: str | None, models: dict[str, list[Backend]]) -> str | None:
        for spelling in (name, name.removesuffix(":latest")) if name else ():
            target = self._aliases.get(spelling, spelling)
            target = self._own_aliases.get(target.lower(), target)
            if target in models:
                return target
            for model, backends in models.items():
                if target.lower() in (model.lower(), backends[0].profile.remote_model.lower()):
                    return model
        return None

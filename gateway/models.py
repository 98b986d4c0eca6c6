"""Which backends may serve a request: by its model, its user and what it asks for."""

from contextlib import suppress

from engine.errors import RequestError
from gateway import calls
from gateway.backends.backend import Backend
from gateway.backends.client import BackendError
from gateway.backends.fleet import Fleet
from gateway.calls import Call
from gateway.config import Settings
from gateway.conversation import has_media
from gateway.dialects.base import ModelCard
from gateway.keys import Keyring, User


class Models:
    def __init__(self, settings: Settings, fleet: Fleet, keyring: Keyring) -> None:
        self._aliases = settings.aliases
        self._default = settings.default_model
        self._fleet = fleet
        self._keyring = keyring

    def is_guarded(self, backend: Backend) -> bool:
        """Whether several scopes use a server that knows nothing of scopes."""
        is_shared = backend.team is None and self._keyring.has_many_scopes
        return is_shared and backend.profile.kind != "worker"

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
        for wanted, is_configured in ((name, name in self._aliases), (self._default, True)):
            if found := self._find(wanted, models):
                return found
            if wanted and is_configured and self._fleet.has_unknown_models:
                message = f"No backend of {wanted} has answered yet."
                raise RequestError(message, status=503, retry_after=5)
        able = {m: b[0].capabilities for m, b in models.items() if task in b[0].capabilities}
        # A llama-server with --embeddings would chat too, though nobody means it to.
        meant = [m for m in able if task == "embedding" or "embedding" not in able[m]]
        choices = meant or list(able) or list(models)
        if len(choices) == 1 or not name:
            return choices[0]
        message = f"model: there is no {name[:200]!r}. The models are: {', '.join(models)}"
        raise RequestError(message, param="model", status=404, code="model_not_found")

    async def load_if_guarded(self, user: User, name: object) -> None:
        """A router's model can be guarded only once it is loaded, so loading comes first."""
        if not self._keyring.has_many_scopes:
            return
        for backend in self.of(user)[self.resolve(user, name)]:
            profile = backend.profile
            if profile.is_routed and profile.kind == "other" and self.is_guarded(backend):
                with suppress(BackendError):
                    await backend.client.get("/props", model=profile.remote_model)
                    await self._fleet.recheck(backend)

    def candidates(self, user: User, model: str, call: Call) -> list[Backend]:
        """Those that can serve the call, whether they are up or not."""
        backends = self.of(user).get(model, [])
        if call.body.get("deterministic") is True and backends:
            backends = [backend for backend in backends if backend.profile.kind == "worker"]
            if not backends:
                message = f"deterministic: {model} runs on a server that cannot promise it"
                raise RequestError(message, param="deterministic")
        if call.path == calls.CHAT and len(backends) > 1 and has_media(call.body["messages"]):
            backends = [b for b in backends if b.profile.kind != "worker"] or backends
        if not call.generates and call.path != calls.EMBEDDINGS:
            backends = [b for b in backends if b.profile.kind != "worker"] or backends
        safe = [b for b in backends if b.profile.kind != "other" or not self.is_guarded(b)]
        if backends and not safe and call.generates:
            raise RequestError(
                f"The server of {model} cannot keep teams' caches apart. Its operator must "
                "reserve it for one team.",
                status=403,
            )
        return safe or backends

    def cards(self, user: User) -> list[ModelCard]:
        models = self.of(user)
        aliases = {alias: self._find(alias, models) for alias in self._aliases}
        names = {name: name for name in models} | aliases
        return [card(name, models[model]) for name, model in names.items() if model]

    def _find(self, name: str | None, models: dict[str, list[Backend]]) -> str | None:
        for spelling in (name, name.removesuffix(":latest")) if name else ():
            target = self._aliases.get(spelling, spelling)
            if target in models:
                return target
            for model, backends in models.items():
                if target.lower() in (model.lower(), backends[0].profile.remote_model.lower()):
                    return model
        return None


def card(name: str, backends: list[Backend]) -> ModelCard:
    first = backends[0]
    return ModelCard(
        name,
        min(backend.profile.context for backend in backends),
        frozenset().union(*(backend.capabilities for backend in backends)),
        first.profile.props.get("chat_template", ""),
        first.profile.identity,
        first.created,
    )

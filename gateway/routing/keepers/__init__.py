"""How the gateway keeps a backend's cache useful. There is one way for each kind of backend.

| Keeper | For |
| --- | --- |
| `WorkerKeeper` | Our engine, which looks after its own cache and reports on it |
| `LooseKeeper` | A server that is best left to choose its own slots |
| `FileKeeper` | A llama-server whose slots keep their contents and can be saved to files |
| `GuardKeeper` | A llama-server that several cache scopes share |
"""

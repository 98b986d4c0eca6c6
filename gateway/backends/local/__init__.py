"""The models that this gateway runs itself, loaded as they are asked for. Start at `manager.py`.

| Module | Job |
| --- | --- |
| `model` | One model's state, and the requests that use it or wait for it |
| `residency` | Decides which models are loaded and with how much memory. It is pure |
| `manager` | Carries that out |
| `launcher` | What it takes to run a model: `workers` for the engine, `commands` for llama-server |
| `supervisor`, `tether` | Keep a process running, and end it with the gateway |
"""

"""Continuous batching. Start at `Lane.step`, which is one turn of the engine's loop."""

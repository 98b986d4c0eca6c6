"""Loads a model, puts the engine together around it, and runs the decode thread."""

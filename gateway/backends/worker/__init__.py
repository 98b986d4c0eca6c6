"""Our own engine, which looks after its own cache and reports on it."""

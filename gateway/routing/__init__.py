"""Which request goes next, and where. Start at `Retries.run`."""

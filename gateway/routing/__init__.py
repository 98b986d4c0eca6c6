"""Which request goes next, and where. Start at `Dispatcher.place`."""

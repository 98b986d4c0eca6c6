"""The client's side: who may ask, and the routes. Start at `Relay.serve`."""

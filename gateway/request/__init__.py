"""A request in the gateway's own shape, and the changes that are made to it."""

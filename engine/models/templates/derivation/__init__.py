"""Finds a template's markers by rendering made-up messages, and seeing what differs."""

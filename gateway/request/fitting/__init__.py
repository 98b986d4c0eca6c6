"""Changes a valid chat where its model's template would refuse it or drop some of it.

`history` lists the repairs to the messages, which are in `turns`, `tool_calls` and `content`.
`prefill`, `effort` and `media` fit the rest. `gateway.request.template_rules` finds out which of
all these a backend needs.
"""

"""Changes a valid chat where its model's template would refuse it or drop some of it.

`history` lists the repairs, which are in `turns`, `tool_calls` and `content`. `thinking` fits the
effort and a prefill, and `media` leaves out images. `gateway.request.template_rules` finds out
which of all these a backend needs.
"""

"""What can be known of a model without running it: its file, from what `--model` says, and its
template's formats.

The gateway imports `names` and `templates`, so this file imports nothing.
"""

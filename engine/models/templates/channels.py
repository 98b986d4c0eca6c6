"""Reads gpt-oss's replies: a series of messages, each with a header that says what it is."""

import re

from engine.models.templates.deltas import Deltas
from engine.models.templates.reply import ReplyShape, Start
from engine.models.templates.request import TOOL_NAME
from engine.models.templates.scanner import Reading, Scanner, Sink

HEADER_OPENINGS = ("<|end|>", "<|start|>", "<|channel|>")
HEADER_CLOSING = "<|message|>"
RECIPIENT = re.compile(rf"\bto=functions\.({TOOL_NAME.pattern})")
STOCK_HEADER = re.compile(r"(<\|\w+\|>(assistant|analysis|commentary|final)?)*")


def read_channels(scanner: Scanner, deltas: Deltas, shape: ReplyShape) -> Reading[None]:
    thought = deltas.reasoning if shape.splits_thinking else deltas.content
    sink: Sink = thought if shape.start is Start.THINKING else deltas.content
    # The prompt ends inside the first header, which may go on with a recipient.
    in_header = shape.start is Start.MAY_THINK and (yield from scanner.sees(" to="))
    while in_header or (yield from scanner.until(HEADER_OPENINGS, sink)):
        in_header = False
        header, closing = yield from scanner.collect((HEADER_CLOSING,))
        scanner.take(len(closing))
        if not closing:
            deltas.content("" if STOCK_HEADER.fullmatch(header) else header)
        elif shape.calls and (recipient := RECIPIENT.search(header)):
            deltas.open_call(recipient[1])
            sink = deltas.arguments
        else:
            sink = thought if "<|channel|>analysis" in header else deltas.content

"""From a chat request to a prompt and a grammar, and from the model's text back to a message."""

from engine.chat.chat import Chat, Turn
from engine.chat.constraints import Constraint, Constraints
from engine.chat.grammar import json_grammar
from engine.models.templates.parser import ReplyParser

__all__ = ["Chat", "Constraint", "Constraints", "ReplyParser", "Turn", "json_grammar"]

"""Puts a query and a document into the one text that a reranker scores."""

import re

import numpy as np

from engine.chat.prompts import Prompts
from engine.llama.model import Model
from engine.protocol.embeddings import RerankRequest
from engine.protocol.errors import ContextOverflowError, RequestError, invalid
from engine.protocol.tokens import Tokens, as_tokens

PLACEHOLDER = re.compile(r"\{(query|document)\}")


class Pairs:
    def __init__(self, model: Model, limit: int) -> None:
        self._vocabulary = vocabulary = model.vocabulary
        self._template = template = model.rerank_template or ""
        self._prompts = Prompts(vocabulary, template, limit)
        self._limit = limit
        end = vocabulary.eos if vocabulary.eos >= 0 else vocabulary.separator
        self._opening = _marker(vocabulary.bos, vocabulary.adds_bos)
        self._end = _marker(end, vocabulary.adds_eos)
        self._separator = _marker(vocabulary.separator, vocabulary.adds_separator)

    def tokenize(self, asked: RerankRequest, scope: str) -> list[Tokens]:
        self._refuse_if_hopeless(asked.query, "query")
        # Tokenized only once, however many documents there are.
        query = self._vocabulary.tokenize(asked.query, parse_special=False)
        if len(query) > self._limit:
            raise self._too_long(len(query), "query")
        quoted = self._prompts.quote(asked.query)

        def pair(document: str) -> Tokens:
            if self._template:
                return self._filled(quoted, self._prompts.quote(document), scope)
            text = self._vocabulary.tokenize(document, parse_special=False)
            parts = [self._opening, query, self._end, self._separator, text, self._end]
            return np.concatenate(parts)

        if len(frame := pair("")) > self._limit:
            raise self._too_long(len(frame), "query")
        tail = _common_end(frame, pair("0"))  # what follows the document, which a cut must keep
        pairs = []
        for number, document in enumerate(asked.documents):
            param = f"documents.{number}"
            if asked.may_cut:
                document = document[: self._prompts.ample_characters]
            self._refuse_if_hopeless(document, param)
            if not len(tokens := pair(document)):
                raise invalid(param, "it is empty, and so is the query")
            if len(tokens) > self._limit and not asked.may_cut:
                raise self._too_long(len(tokens), param)
            pairs.append(np.delete(tokens, slice(self._limit - tail, len(tokens) - tail)))
        return pairs

    def _filled(self, query: str, document: str, scope: str) -> Tokens:
        texts = {"query": query, "document": document}
        prompt = PLACEHOLDER.sub(lambda match: texts[match[1]], self._template)
        tokens = self._prompts.chat(prompt, scope)
        # A chat is given a BOS token if it lacks one. This template is the whole prompt.
        has_own = self._template.startswith(self._vocabulary.text(self._vocabulary.bos))
        return tokens[1:] if self._vocabulary.adds_bos and not has_own else tokens

    def _refuse_if_hopeless(self, text: str, param: str) -> None:
        try:
            self._prompts.refuse_if_hopeless(text, param)
        except ContextOverflowError as error:
            raise self._too_long(error.prompt_tokens, param) from None

    def _too_long(self, tokens: int, param: str) -> RequestError:
        is_query = param == "query"
        return RequestError(
            f"{param}: {'it' if is_query else 'with the query, it'} takes {tokens} tokens, and "
            f"this model reads at most {self._limit} for a query and a document together. "
            + ("Shorten it." if is_query else 'Shorten it, or send truncation: "auto".'),
            param=param,
            code="context_length_exceeded",
        )


def _common_end(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    return int(np.cumprod(first[::-1][:length] == second[::-1][:length]).sum())


def _marker(token: int, is_added: bool) -> Tokens:
    return as_tokens([token] if is_added and token >= 0 else [])

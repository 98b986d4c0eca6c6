"""Makes a llama-server answer as the engine does. Start at `generation.py` or `embeddings.py`.

| Module | Job |
| --- | --- |
| `generation` | One chat or completion: what the server is told, and which of the below apply |
| `raw_calls` | Asks for plain text under our own grammar, where its parser gets calls wrong |
| `completion_route` | Gets that text where its chat route would garble it |
| `parsing` | Finds the thinking and the calls in that text |
| `named_tool` | Forces the call that a `tool_choice` names, on the other templates |
| `stopping` | Looks for stop strings in the answer alone |
| `logprobs` | Asks for them in the one way that always works |
| `streams` | Ends an edited stream with its usage, and gathers a stream into a whole reply |
| `embeddings` | Cuts texts and vectors |
| `mistakes` | Tells a client's mistake from a fault of the server, which calls both 500 |
"""

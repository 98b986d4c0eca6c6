"""What one chat request may ask for. Each bound is well above what real agents send."""

MAX_TOOLS = 1024
MAX_TOOL_NAME_CHARS = 256

# One tool's parameters, or one response format, as compact JSON.
MAX_SCHEMA_BYTES = 256 * 1024
# Of one object. The time to compile it grows with the square of this.
MAX_SCHEMA_PROPERTIES = 1024
# Of a schema, and of the arguments of an earlier call, which past this are shown as text.
MAX_JSON_DEPTH = 64
# Everything that one reply is constrained to: with `tool_choice: "required"`, all the tools.
MAX_GRAMMAR_CHARS = 2 * 1024 * 1024
MAX_GBNF_SECONDS = 2.0  # of processor time, to write one grammar

MAX_RENDER_SECONDS = 2.0
MAX_RENDER_CHARS = 32 * 1024 * 1024

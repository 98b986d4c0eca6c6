"""Guesses a reply's next tokens, for the model to verify in the same batch."""

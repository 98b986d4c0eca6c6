"""From logits to a reply's tokens and text."""

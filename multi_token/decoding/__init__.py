"""From logits to text: the one implementation behind chat, evaluation and the server."""

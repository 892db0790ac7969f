"""How `prefetch` reads an iterable: its passes, and what becomes of batches left unread."""

OPERATION = "prefetch"

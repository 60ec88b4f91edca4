"""The trace record, the chat codec, the reply parser and the turn loop."""

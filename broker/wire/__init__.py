"""The wire: generated stubs, batching for one stream, channels, and the words as messages."""

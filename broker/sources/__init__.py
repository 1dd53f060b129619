"""Where episodes come from. To serve your own, subclass `Source` and `Episode`."""

from broker.sources.protocol import BadArguments, Episode, Source, SourceFull, parse_arguments

__all__ = ["BadArguments", "Episode", "Source", "SourceFull", "parse_arguments"]

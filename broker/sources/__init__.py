"""Where episodes come from. To serve your own, subclass `Environment`, or else `Source` and `Episode`."""

from broker.sources.classes.environment import Environment, tool
from broker.sources.protocol import BadArguments, Episode, Source, SourceFull, parse_arguments

__all__ = ["BadArguments", "Environment", "Episode", "Source", "SourceFull", "parse_arguments", "tool"]

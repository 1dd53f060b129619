"""`episode-broker` with de-duplication switched off, to show that the chaos run would notice."""

from broker.cli.main import main
from broker.play import play
from broker.play.calls import CallLog

if __name__ == "__main__":
    CallLog.original_of = lambda *_, **__: None
    play.disagreement = lambda *_: None  # which would mask what ran twice
    main()

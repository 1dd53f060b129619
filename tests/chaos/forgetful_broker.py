"""`episode-broker` with de-duplication switched off, to show that the chaos run would notice."""

from broker.cli.main import main
from broker.play.calls import CallLog
from broker.play.cookies import Cookies

if __name__ == "__main__":
    CallLog.original_of = lambda *_, **__: None
    Cookies.add_call = Cookies.restore_call = lambda *_, **__: None  # which would mask what ran twice
    main()

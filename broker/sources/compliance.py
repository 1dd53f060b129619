"""The compliance suite, for those who write a source of their own.

With pytest:

    @pytest.mark.parametrize("check", CHECKS)
    async def test_my_source(check):
        await run_check(check, MySource())
"""

from broker.sources.check.compliance import CHECKS, NotCompliant, Subject, run_check

__all__ = ["CHECKS", "NotCompliant", "Subject", "run_check"]

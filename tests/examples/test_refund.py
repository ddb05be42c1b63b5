import pytest
from support.example_processes import read_until, running


@pytest.mark.slow
async def test_a_refund_is_escalated_paid_and_followed_up(tmp_path):
    async with running("refund.py", cwd=tmp_path) as job:
        assert (await read_until(job.stdout)).splitlines() == [
            "to the team lead: Refund $40.00 for A-17?",
            "to the manager: Refund $40.00 for A-17?",
            "paid $40.00 for A-17",
            "to the customer: Has the money arrived? Your receipt is receipt-A-17.",
            "refund/A-17 refunded",
        ]

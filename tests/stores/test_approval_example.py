import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "approval.py"


def test_one_process_asks_and_another_approves(tmp_path):
    def run(step):
        return subprocess.check_output([sys.executable, EXAMPLE, step], cwd=tmp_path, text=True)

    assert run("ask") == "pending: refund {'order': 17, 'amount': 40}\n"
    assert run("yes") == "(paying 40 for order 17)\ndone: Order 17: refunded 40\n"
    assert run("yes") == "Nothing waits for an answer.\n"

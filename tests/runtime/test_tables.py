"""Lists in the runtime that must agree with one another."""

from toolnexus._definitions._options import _CHECKS, Options
from toolnexus.agents import RunOptions


def test_every_option_has_a_check_and_a_field():
    assert _CHECKS.keys() == RunOptions.__optional_keys__ == set(Options.__struct_fields__)

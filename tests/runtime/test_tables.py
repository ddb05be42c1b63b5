"""Lists in the runtime that must agree with one another."""

import gc

from cast import member

from toolnexus._base._state import Mutable
from toolnexus._runtime._options import _CHECKS, Options
from toolnexus.agents import RunOptions


def test_every_option_has_a_check_and_a_field():
    assert _CHECKS.keys() == RunOptions.__optional_keys__ == set(Options.__struct_fields__)


async def test_the_collector_tracks_an_instance_of_each_class_that_is_marked_always_tracked():
    """Or a cycle through it would never be freed."""
    marked = {cls for cls in Mutable.__subclasses__() if cls.__setattr__ is object.__setattr__}

    def tracked():
        return {each for each in gc.get_objects() if type(each) in marked}

    async def model(request):
        new.update(tracked() - earlier)
        return {"content": "Done."}

    earlier, new = tracked(), set()
    assert (await member("clerk").run("Hello.", in_process=model)).text == "Done."
    assert len(marked) > 5 and set(map(type, new)) == marked

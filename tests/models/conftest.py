import os
import re

import pytest


@pytest.fixture(autouse=True)
def no_endpoint_from_the_environment(request, monkeypatch):
    if not request.node.get_closest_marker("live"):
        for name in list(os.environ):
            if re.match(r"OPENAI_|ANTHROPIC_|TOOLNEXUS_|\w+_PROXY$", name, re.IGNORECASE):
                monkeypatch.delenv(name)

"""What changes an agent's recipe, and what does not."""

import pytest

from toolnexus import LLM, define_tool
from toolnexus.agents import Budget, agent


def lookup(about="Look it up.", kind=str):
    def lookup(name): ...

    lookup.__annotations__["name"] = kind
    return define_tool(lookup, description=about)


def output(about="USD", order="ab"):
    return {"properties": {name: {"type": "number", "description": about} for name in order}, "required": list(order)}


def recipe_of(llm=(), member_soul="Dig.", helper_soul="Count.", tool=None, **changes):
    member, helper = agent("member", does="digs", soul=member_soul), agent("helper", does="counts", soul=helper_soul)
    tools = [tool or lookup(), helper.as_tool()]
    settings = {"does": "leads", "soul": "Lead.", "team": [member], "uses": {"tools": tools}, "output": output()}
    lead = agent("lead", **settings | changes)
    member.team = [lead]
    hosted = {"tools": [{"type": "mcp", "authorization": "one"}]}
    return lead.recipe(LLM(**{"model": "m", "request_params": hosted, **dict(llm)}))


@pytest.mark.parametrize(
    "change",
    [
        {"soul": "Follow."},
        {"model": "other"},
        {"llm": {"model": "other"}},
        {"llm": {"request_params": {"temperature": 0}}},
        {"output": output("EUR")},
        {"tool": lookup(kind=int)},
        {"tool": lookup("Look it up, in euros.")},
        {"member_soul": "Guess."},
        {"helper_soul": "Guess."},
    ],
)
def test_what_shapes_an_answer_changes_the_recipe(change):
    assert recipe_of(**change) != recipe_of()


@pytest.mark.parametrize(
    "change",
    [
        {"model": "m"},
        {"budget": Budget(max_turns=3)},
        {"output": output(order="ba")},
        {"llm": {"api_key": "k", "base_url": "http://localhost:1", "retries": 9, "max_output_tokens": 5}},
        {"llm": {"price": {"input": 1, "output": 2}}},
        {"llm": {"request_params": {"tools": [{"type": "mcp", "authorization": "two"}]}}},
    ],
)
def test_keys_prices_and_limits_leave_the_recipe_alone(change):
    assert recipe_of(**change) == recipe_of()


def test_the_recipe_that_stored_answers_are_found_by_does_not_drift():
    assert recipe_of() == "7af611dbb631ff9ac8e9b67928e0c79e"

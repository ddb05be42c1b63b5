"""The flags that the commands share, and the runtime options that they stand for."""

import contextlib
import functools
import os
import resource
import shlex
from collections.abc import AsyncIterator, Callable
from decimal import Decimal, InvalidOperation
from typing import Any

import attrs
import click

from .. import LLM, ConfigError, Document, Image
from ..agents import Agent, AgentDef, Budget, RunOptions
from ..stores import open_store
from ._team import Team

Command = Callable[..., Any]

_DEFAULT_MODEL_CALLS = 64
_CAPS = {
    "max_tokens": "Tokens for the whole team.",
    "max_tool_calls": "Tool calls for the whole team.",
    "max_wall_ms": "Milliseconds of work.",
    "max_turns": "Model calls for one prompt.  [default: 20; in chat 200]",
    "max_children": "Agents that the first may start; for map, items.",
    "max_depth": "Levels of agents.  [default: 5]",
}


@attrs.frozen(kw_only=True)
class Flags:
    model: str | None
    base_url: str | None = attrs.field(repr=False)
    style: str | None
    store: str | None = attrs.field(repr=False)
    run_id: str | None
    budget: Budget
    rpm: int | None = None
    tpm: int | None = None
    models: tuple[str, ...] = ()  # every --model, for `map` to compare. `model` is the last

    def names_a_model(self) -> bool:
        return bool(self.model or os.environ.get("TOOLNEXUS_MODEL", "").strip())

    def llm(self, team: Team) -> LLM:
        """The team's own settings under the flags."""
        pace = {"requests_per_minute": self.rpm, "tokens_per_minute": self.tpm}
        changes = {"model": self.model, "base_url": self.base_url, "style": self.style} | pace
        llm = changed_llm(team.llm, **{name: value for name, value in changes.items() if value})
        return attrs.evolve(llm, api_key=llm.api_key or os.environ.get("TOOLNEXUS_API_KEY") or None)

    @contextlib.asynccontextmanager
    async def open(self, team: Team, *, needs_model: bool = True) -> AsyncIterator[tuple[Agent[Any], RunOptions]]:
        """The team's first agent, and the options to run it with. MCP servers live as long as the block.

        The budget is not among the options: each command has its place for that.
        """
        concurrency = self.budget.max_concurrent or 0
        allow_open_files(256 + 4 * concurrency)
        options: RunOptions = {
            "llm": self.llm(team),
            "max_concurrent_turns": max(concurrency, _DEFAULT_MODEL_CALLS),
            "run_id": self.run_id or os.urandom(6).hex(),
        }
        async with contextlib.AsyncExitStack() as stack:
            agent = await stack.enter_async_context(team.open())
            named = self.names_a_model() or team.llm.model or _names_its_models(agent.registry()[agent.name])
            if needs_model and not named:
                raise ConfigError(
                    "no model is configured: pass --model NAME, set TOOLNEXUS_MODEL, or name one under [llm] in a team "
                    "file. The key comes from OPENAI_API_KEY or ANTHROPIC_API_KEY; for a local server, add --base-url"
                )
            if self.store:
                options["store"] = await stack.enter_async_context(open_store(self.store))
            yield agent, options

    def store_flag(self) -> str:
        """`--store` as a hint may show it. An address can hold a password."""
        return f"--store {'URL' if not self.store or '://' in self.store else shlex.quote(self.store)}"

    def model_flags(self) -> str:
        """The flags about the model that were given, as a hint may show them."""
        url = "URL" if self.base_url and any(mark in self.base_url for mark in "@?") else self.base_url
        given = {"--model": self.model, "--base-url": url, "--style": self.style, "--rpm": self.rpm, "--tpm": self.tpm}
        return " ".join(f"{flag} {shlex.quote(str(value))}" for flag, value in given.items() if value)


def _names_its_models(definition: AgentDef) -> bool:
    """A workflow calls no model itself, but the agents that its code names do."""
    agents = [definition]
    for agent in agents:  # it grows
        named = [each for each in agent.body.ingredients() if isinstance(each, AgentDef)] if agent.body else []
        for each in (*named, *agent.team.values(), *agent.handoffs.values()):
            if all(each.source is not known.source for known in agents):
                agents.append(each)
    return all(each.model or each.body for each in agents)


def changed_llm(llm: LLM, **changes: Any) -> LLM:
    """The settings with some replaced. A price stays with its model, and secrets stay with their endpoint."""
    new = attrs.evolve(llm, **changes)
    if llm.model not in (None, new.model):
        new = attrs.evolve(new, price=None)
    has_moved = new.base_url != llm.base_url
    if not new.base_url and (new.model, new.style) != (llm.model, llm.style):
        has_moved = _vendor_of_secrets(llm) not in (None, _vendor(new))
    if not has_moved:
        return new
    # A fallback that names no place would follow the first model, with a key of its own.
    fallback = [each for each in llm.fallback if each.base_url or each.style or not (each.api_key or each.headers)]
    return attrs.evolve(new, api_key=None, headers=None, fallback=fallback)


def _vendor(llm: LLM) -> str:
    """Whose address gets the requests of a model that has no `base_url`."""
    if llm.style:
        return llm.style.removesuffix("-responses")
    has_anthropic = any(os.environ.get(name) for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"))
    is_gateway = os.environ.get("OPENAI_BASE_URL") and not has_anthropic  # which serves every model
    return "anthropic" if (llm.model or "").startswith("claude") and not is_gateway else "openai"


def _vendor_of_secrets(llm: LLM) -> str | None:
    """`None` if the settings do not tell: they then hold a key for whichever model is chosen."""
    key = llm.api_key if isinstance(llm.api_key, str) else ""
    if key.startswith("sk-ant-") and not llm.style:
        return "anthropic"
    if llm.model or llm.style:
        return _vendor(llm)
    owners = (name for name in ("openai", "anthropic") if key and key == os.environ.get(f"{name.upper()}_API_KEY"))
    return next(owners, "openai" if key.startswith("sk-") else None)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

grace_option = click.option(
    "--grace-ms",
    type=click.IntRange(0),
    default=10_000,
    metavar="N",
    show_default=True,
    help="How long running work gets after Ctrl-C or SIGTERM.",
)


def read_attachment(path: str) -> Image | Document:
    """Read an image, a PDF or a text file, detecting the type from its bytes. Raises `ConfigError`."""
    try:
        return Image.from_path(path)
    except ConfigError as error:
        try:
            return Document.from_path(path)
        except ConfigError:
            raise ConfigError(f"{error}; a PDF and UTF-8 text can be attached too") from None


attach_option = click.option(
    "--attach",
    "attachments",
    metavar="FILE",
    multiple=True,
    callback=lambda _context, _option, paths: [read_attachment(path) for path in paths],
    help="An image, a PDF or a text file to send with the prompt. It can be given several times.",
)


def _dollars(_context: click.Context, _option: click.Parameter, text: str | None) -> Decimal | None:
    if text is None:
        return None
    with contextlib.suppress(InvalidOperation):
        if (amount := Decimal(text.strip().removeprefix("$"))).is_finite() and amount >= 0:
            return amount
    raise click.BadParameter(f"{text!r} is not an amount of dollars from 0 up, such as 2.50.")


def store_option(*, required: bool) -> Callable[[Command], Command]:
    about = "A SQLite file or a postgresql:// URL that keeps runs."
    return click.option(
        "--store", metavar="PATH", envvar="TOOLNEXUS_STORE", show_envvar=True, required=required, help=about
    )


def shared_flags(command: Command) -> Command:
    """Add the shared flags to a command, which gets them as its argument `flags`."""

    @functools.wraps(command)
    def collect(**given: Any) -> Any:
        caps = {name: given.pop(name) for name in (*_CAPS, "max_cost_usd")}
        budget = Budget(max_concurrent=given.pop("concurrency"), **caps)
        rest = {name: given.pop(name) for name in ("base_url", "style", "store", "run_id", "rpm", "tpm")}
        models = given.pop("model")
        flags = Flags(model=models[-1] if models else None, models=tuple(dict.fromkeys(models)), budget=budget, **rest)
        return command(flags=flags, **given)

    def number(name: str, least: int, about: str) -> Callable[[Command], Command]:
        return click.option(f"--{name.replace('_', '-')}", type=click.IntRange(least), metavar="N", help=about)

    styles = click.Choice(["openai", "anthropic", "openai-responses"], case_sensitive=False)
    options = [
        click.option(
            "--model", multiple=True, metavar="NAME", help="The model. Else the team file's, else TOOLNEXUS_MODEL."
        ),
        click.option("--base-url", metavar="URL", help="Its endpoint. A key for it goes in TOOLNEXUS_API_KEY."),
        click.option("--style", type=styles, help="The endpoint's wire format."),
        number("rpm", 1, "Send the model at most this many requests a minute."),
        number("tpm", 1, "Send the model at most this many tokens a minute."),
        store_option(required=False),
        click.option("--run-id", metavar="ID", help="The run's name in the store. Repeat it to continue the run."),
        number("concurrency", 1, "Children, or items of a map, that run at once.  [default: 32]"),
        click.option("--max-cost-usd", metavar="USD", callback=_dollars, help="Dollars for the whole team."),
        *(number(name, int(name == "max_depth"), about) for name, about in _CAPS.items()),
    ]
    decorated: Command = collect
    for option in reversed(options):
        decorated = option(decorated)
    return decorated


def allow_open_files(wanted: int) -> None:
    """Raise the limit on open files. Each model call in flight needs a socket, and the usual limit is 1,024 or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))

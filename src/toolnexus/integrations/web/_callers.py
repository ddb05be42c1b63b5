"""Who a request comes from."""

import inspect
import ipaddress
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import anyio.to_thread
import attrs
from starlette.requests import Request

from ... import ConfigError
from ...agents import Allowance

Authenticate = Callable[[Request], Any]


@attrs.frozen
class Caller:
    """The identity that `authenticate` returns for a request.

    Callers with the same `name` share their conversations, and cannot reach any others. `deps` and `allowances` apply
    to each turn that the request starts. Only an `operator` may read `/metrics`, and sees the text of errors in the
    console.
    """

    name: str = attrs.field()
    deps: Any = attrs.field(default=None, kw_only=True, repr=False)
    allowances: Sequence[Allowance] = attrs.field(default=(), kw_only=True)
    operator: bool = attrs.field(default=False, kw_only=True, validator=attrs.validators.instance_of(bool))

    @name.validator
    def _check_name(self, _: object, name: object) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= 256 or not name.isprintable():
            raise ConfigError(f"a caller's name must be 1 to 256 printable characters, not {name!r:.80}")


LOCAL = Caller("local", operator=True)  # the person at this machine

# A proxy or a tunnel on this machine connects from loopback too, and says whom it speaks for in one of these.
_PROXY_HEADER = re.compile(r"forwarded|via|x-forwarded-.*|x-envoy-.*|tailscale-.*|.*-(real|client|connecting)-ip")


def is_local(request: Request) -> bool:
    """Whether the request comes straight from this machine, and was addressed to it."""
    if request.client is None or any(map(_PROXY_HEADER.fullmatch, request.headers)):
        return False
    return _is_loopback(request.client.host) and _is_loopback(request.url.hostname or "")


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


async def call_host(function: Callable[[Any], Any], argument: object) -> Any:
    """Call a function of the host's. A sync one runs in a thread, since it may look something up."""
    if inspect.iscoroutinefunction(function):
        found = function(argument)
    else:
        found = await anyio.to_thread.run_sync(function, argument)
    return await found if inspect.isawaitable(found) else found


async def identify(authenticate: Authenticate, request: Request) -> Caller | None:
    match await call_host(authenticate, request):
        case None | False | "":
            return None
        case Caller() as caller:
            return caller
        case str(name):
            return Caller(name)
        case Mapping() as fields:
            return Caller(**fields)
        case other:
            raise ConfigError(f"authenticate must return a Caller, a name or None, not {type(other).__name__}")

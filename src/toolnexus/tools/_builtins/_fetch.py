"""Fetching a page from the public web."""

import html
import ipaddress
import re
from collections.abc import Collection
from typing import TYPE_CHECKING

import trio

from ..._util._callbacks import on_trio
from ..._values._errors import ToolnexusError
from ..._values._results import ToolResult

if TYPE_CHECKING:
    import httpx

SECONDS = 30
MAX_REDIRECTS = 5

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_TAG_END = r"""(?:=\s*+"[^"<]*+"|=\s*+'[^'<]*+'|[^<>])*+>"""  # a quoted value may hold a ">"


class Fetcher:
    def __init__(self, allow_private: bool | Collection[str]) -> None:
        self._allow_all = allow_private is True
        self._allowed = () if isinstance(allow_private, bool) else [host.lower() for host in allow_private]

    @on_trio
    async def webfetch(self, url: str) -> ToolResult:
        """Get a web page or another text by its http or https URL. HTML is reduced to its text."""
        import httpx

        from .._web import CUT_NOTE

        target = httpx.URL(url)
        with trio.move_on_after(SECONDS):
            for _ in range(MAX_REDIRECTS + 1):
                response, text, cut = await self._get(target)
                if not response.has_redirect_location:
                    break
                target = target.join(response.headers["Location"])
            else:
                raise ToolnexusError(f"more than {MAX_REDIRECTS} redirects")
            if "html" in response.headers.get("Content-Type", "").lower():
                text = _visible_text(text)
            status = "" if response.is_success else f"HTTP {response.status_code} {response.reason_phrase}\n"
            metadata = {"status": response.status_code, "url": str(target)}
            return ToolResult(status + text + (CUT_NOTE if cut else ""), not response.is_success, metadata)
        raise ToolnexusError(f"{target.host} timed out after {SECONDS} s")

    async def _get(self, url: "httpx.URL") -> "tuple[httpx.Response, str, bool]":
        import httpx

        from .._web import exchange

        if url.scheme not in ("http", "https") or not url.host:
            raise ToolnexusError(f"only http and https URLs can be fetched, not {str(url)!r}")
        host = url.raw_host.decode()
        try:
            found = await trio.socket.getaddrinfo(host, url.port, type=trio.socket.SOCK_STREAM)
        except OSError as error:
            raise ToolnexusError(f"cannot find the host {host}: {error}") from None
        addresses = [str(entry[4][0]) for entry in found]
        if not (self._allow_all or url.host in self._allowed or all(map(is_public, addresses))):
            raise ToolnexusError(f"refused: {host} is a private or loopback address")
        problem = None
        for address in addresses:
            # To the very address that was checked: a second look-up, or a proxy's, could give another.
            request = httpx.Request(
                "GET",
                url.copy_with(host=address),
                headers={"Host": url.netloc.decode()},
                extensions={"sni_hostname": host, "timeout": {"connect": SECONDS / 3}},
            )
            try:
                return await exchange(request, proxies=False)
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                problem = error
        raise ToolnexusError(f"cannot connect to {host}: {problem}".removesuffix(": "))


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if address.is_site_local:
            return False
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not (address.is_multicast or address.is_reserved)


def _visible_text(page: str) -> str:
    # Each pattern is linear on any input, which html.parser is not.
    page = re.sub(rf"(?is)<(script|style|svg)(?=[\s>]){_TAG_END}(?<!/>).*?(?:</\1\s*>|\Z)|<!--.*?(?:-->|\Z)", "", page)
    page = re.sub(rf"(?i)</?(?:p|div|br|li|tr|h[1-6]|pre|title|section|dt|dd)\b{_TAG_END}", "\n", page)
    page = re.sub(rf"</?[a-zA-Z!?]{_TAG_END}", "", re.sub(r"(?i)</t[dh]>", "\t", page))
    return "\n".join(line.rstrip() for line in html.unescape(page).splitlines() if line.strip())

import gzip
import json
import socket
import ssl

import pytest
import trio
import trustme
from support.tool_fixtures import WebServer

from toolnexus import ConfigError, ToolContext, ToolResult, builtin_tools, http_tool
from toolnexus.tools._builtins._fetch import is_public
from toolnexus.tools._web import _ssl_context


@pytest.fixture
async def server(nursery, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    return await WebServer().start(nursery)


@pytest.fixture
async def tls_server(nursery, monkeypatch, tmp_path):
    """Its certificate is for pages.test alone, from the authority in `SSL_CERT_FILE`. Every name leads to it."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("pages.test").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    monkeypatch.setenv("no_proxy", "*")
    trio.socket.set_custom_hostname_resolver(LoopbackResolver())
    _ssl_context.cache_clear()
    yield await WebServer().start(nursery, context)
    _ssl_context.cache_clear()


class LoopbackResolver(trio.abc.HostnameResolver):
    def __init__(self):
        self.asked = []

    async def getaddrinfo(self, host, port, *args, **options):
        self.asked.append(host)
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port))]

    async def getnameinfo(self, sockaddr, flags):
        raise NotImplementedError


def fetch(url, allow_private=True):
    return builtin_tools(".", ["webfetch"], allow_private=allow_private)[0].execute({"url": url})


def call_endpoint(url):
    return http_tool(name="t", description="", url=url).execute({})


async def test_webfetch_refuses_loopback_however_it_is_named(server):
    trio.socket.set_custom_hostname_resolver(LoopbackResolver())
    for host in ("127.0.0.1", "localhost", "pages.test", "[::ffff:127.0.0.1]"):
        result = await fetch(f"http://{host}:{server.port}/", allow_private=False)
        assert result.is_error and "private or loopback" in result.output
    assert server.requests == []


def test_which_addresses_are_public():
    private = ["10.0.0.1", "192.168.0.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "::1", "fe80::1", "fc00::1"]
    disguised = ["::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::10.0.0.1"]
    assert not any(map(is_public, private + disguised))
    assert all(map(is_public, ["11.0.0.1", "2600::1", "64:ff9b::b00:1"]))


async def test_webfetch_checks_each_redirect_and_connects_to_the_address_it_checked(server):
    trio.socket.set_custom_hostname_resolver(resolver := LoopbackResolver())
    server.routes["/near"] = (302, {"Location": "/page"}, b"")
    server.routes["/far"] = (302, {"Location": f"http://other.test:{server.port}/page"}, b"")
    server.routes["/loop"] = (302, {"Location": "/loop"}, b"")
    base, allowed = f"http://pages.test:{server.port}", ["pages.test"]
    assert (await fetch(f"{base}/near", allowed)).output == "ok"
    assert resolver.asked == [b"pages.test"] * 2 and server.requests[1][1]["host"] == f"pages.test:{server.port}"
    assert "other.test is a private" in (await fetch(f"{base}/far", allowed)).output
    assert [target for target, _, _ in server.requests] == ["/near", "/page", "/far"]
    assert "redirects" in (await fetch(f"{base}/loop", allowed)).output
    assert "only http" in (await fetch("file:///notes.txt")).output


async def test_webfetch_gives_text_and_caps_it(server):
    page = "<html><style>p {}</style><h1>Café</h1><p>a &lt; <b>b</b></p><script>1<2</script>".encode("latin-1")
    server.routes["/page"] = (200, {"Content-Type": "text/html; charset=latin-1"}, page)
    server.routes["/large"] = (200, {}, b"x" * 5_000_000)
    server.routes["/packed"] = (200, {"Content-Encoding": "gzip"}, gzip.compress(b"x" * 5_000_000))
    server.routes["/gone"] = (404, {}, b"no such page")
    assert (await fetch(f"{server.url}/page")).output == "Café\na < b"
    for path in ("large", "packed"):
        assert (await fetch(f"{server.url}/{path}")).output.startswith("x" * 1_000_000 + "\n[cut")
    result = await fetch(f"{server.url}/gone")
    assert result.is_error and result.output == "HTTP 404 Said\nno such page"


@pytest.mark.parametrize(
    "markup",
    [
        "<svg-icon></svg-icon>",
        '<svg class="x"/>',
        "<svg><title>icon</title></svg>",
        '<style media="a>b">p {}</style>',
        "<script>if (a<b) c()</script >",
        """<a class="[&>p]:m-0" onclick='() => go()'></a>""",
        '<?xml version="1.0"?>',
    ],
)
async def test_markup_neither_shows_nor_hides_the_text_after_it(server, markup):
    server.routes["/"] = (200, {"Content-Type": "text/html"}, f"<p>before</p>{markup}<p>after</p>".encode())
    assert (await fetch(server.url)).output == "before\nafter"


@pytest.mark.parametrize("call", [fetch, call_endpoint])
async def test_https_checks_the_certificate_against_the_name_in_the_url(tls_server, call):
    assert (await call(f"https://pages.test:{tls_server.port}/")).output == "ok"
    for url in f"https://other.test:{tls_server.port}/", tls_server.url:
        result = await call(url)
        assert result.is_error and "certificate is not valid for" in result.output
    assert [headers["host"] for _, headers, _ in tls_server.requests] == [f"pages.test:{tls_server.port}"]


@pytest.mark.parametrize("call", [fetch, call_endpoint])
async def test_https_refuses_an_unknown_authority(tls_server, call, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    result = await call(f"https://pages.test:{tls_server.port}/")
    assert result.is_error and "certificate verify failed" in result.output
    assert tls_server.requests == []


@pytest.mark.parametrize("call", [fetch, call_endpoint])
async def test_a_cancel_closes_the_connection(server, call):
    server.routes["/"] = (200, {}, None)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(call, f"{server.url}/")
        await server.asked.wait()
        nursery.cancel_scope.cancel()
    with trio.fail_after(5):
        await server.hung_up.wait()


async def test_arguments_are_escaped_for_their_place(server, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "kept-secret")
    tool = http_tool(
        name="t", description="", url=server.url + "/a/{id}?v=1&q={q}", headers={"X-Note": "{note}"}, query=["tag"]
    )
    result = await tool.execute({"id": "../b?c#d", "q": "${SHOP_KEY}&v=2", "note": "a\r\nX-More: é", "tag": "a b"})
    assert result == ToolResult("ok", False, {"status": 200})
    [(target, headers, _)] = server.requests
    assert target == "/a/..%2Fb%3Fc%23d?v=1&q=%24%7BSHOP_KEY%7D%26v%3D2&tag=a%20b"
    assert headers["x-note"] == "a%0D%0AX-More: %C3%A9" and "x-more" not in headers
    assert "cannot be part of the path" in (await tool.execute({"id": "..", "q": "", "note": ""})).output


async def test_other_arguments_go_in_the_body_or_the_query(server):
    options = {"name": "t", "description": "", "url": server.url + "/{id}?v=1", "input_schema": {"type": "object"}}
    await http_tool(method="post", query=["dry"], **options).execute({"id": 7, "dry": True, "lines": [1]})
    await http_tool(**options).execute({"id": 7, "n": [1, 2], "none": None})
    assert [(target, body and json.loads(body)) for target, _, body in server.requests] == [
        ("/7?v=1&dry=true", {"lines": [1]}),
        ("/7?v=1&n=1&n=2", b""),
    ]
    assert "'v' is fixed" in (await http_tool(**options).execute({"id": 7, "v": 2})).output


async def test_secrets_reach_the_server_and_not_the_model(server, monkeypatch):
    headers = {"Authorization": "Bearer ${SHOP}", "X-Shop": "literal-secret", "X-Api-Version": "2024-01-01"}
    tool = http_tool(name="t", description="", url=server.url, headers=headers)
    assert "${SHOP} is not set" in (await tool.execute({})).output
    monkeypatch.setenv("SHOP", "from/env")
    server.routes["/"] = (401, {}, b"bad from/env from%2Fenv literal-secret 2024-01-01")
    assert (await tool.execute({})).output == "HTTP 401 Said\nbad [secret] [secret] [secret] 2024-01-01"
    assert server.requests[0][1]["authorization"] == "Bearer from/env"
    assert "literal-secret" not in repr(vars(tool))
    monkeypatch.setenv("SHOP", "broken\nsecret")
    result = await tool.execute({})
    assert result.is_error and "'Authorization'" in result.output and "broken" not in result.output


async def test_a_function_gives_each_caller_its_own_headers_which_stay_secret(server, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "kept-secret")
    tool = http_tool(name="t", description="", url=server.url, headers=lambda ctx: {"X-Key": ctx.deps})
    server.routes["/"] = (401, {}, b"bad acme-key")
    assert (await tool.execute({}, ToolContext(deps="acme-key"))).output == "HTTP 401 Said\nbad [secret]"
    await tool.execute({}, ToolContext(deps="${SHOP_KEY}{id}"))
    for bad in None, "line\nbreak":
        assert (await tool.execute({}, ToolContext(deps=bad))).is_error
    assert [headers["x-key"] for _, headers, _ in server.requests] == ["acme-key", "${SHOP_KEY}{id}"]


async def test_http_tool_follows_no_redirect(server):
    server.routes["/"] = (302, {"Location": "/next"}, b"")
    assert (await call_endpoint(server.url)).is_error
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "http://{host}/a"}, "host that no argument"),
        ({"url": "${BASE}{rest}"}, "host that no argument"),
        ({"url": "shop.test/a"}, "must start with"),
        ({"url": None}, "must start with"),
        ({"url": "${BASE}/a#top", "query": ["q"]}, "never sent"),
        ({"url": "${BASE}/a", "method": "FETCH"}, "unknown HTTP method"),
        ({"url": "${BASE}/{id}", "input_schema": {"properties": {"ids": {}}}}, "did you mean 'ids'"),
    ],
)
def test_an_endpoint_that_cannot_work_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        http_tool(name="t", description="", **options)

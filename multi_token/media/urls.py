"""The content of a data: URI, or of a URL that is downloaded within limits and from checked addresses only."""

import base64
import contextlib
import http.client
import io
import ipaddress
import socket
import string
import threading
import time
import urllib.request
from collections.abc import Callable, Collection
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit

from multi_token import compat
from multi_token.errors import AccessError, InputError, summary
from multi_token.media import limits

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_AS_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")
_SLICE = 1 << 20


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        # These forms carry an IPv4 address, which is where the traffic ends up.
        inner = ip.ipv4_mapped or ip.sixtofour or (ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else None)
        if inner is not None:
            return is_public(str(inner))
        if ip.is_site_local:
            return False
    return ip.is_global and not ip.is_multicast and not ip.is_reserved


class _Connector(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Opens sockets itself, so that the address checked is the address used."""

    def __init__(self, allowed_hosts: Collection[str] | None) -> None:
        super().__init__()
        self.allowed_hosts = allowed_hosts
        self.deadline = time.monotonic() + limits.MAX_URL_SECONDS
        self.sockets: list[socket.socket] = []

    def do_open(
        self, http_class: Callable[..., http.client.HTTPConnection], req: urllib.request.Request, **options: object
    ) -> http.client.HTTPResponse:
        def connection(host: str, *positional: object, **named: object) -> http.client.HTTPConnection:
            made = http_class(host, *positional, **named)
            compat.open_sockets_with(made, self.connect)
            return made

        return super().do_open(connection, req, **options)

    def connect(self, target: tuple[str, int]) -> socket.socket:
        host, port = target[0].lower(), target[1]
        addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        listed = self.allowed_hosts is None or host in self.allowed_hosts or f"{host}:{port}" in self.allowed_hosts
        if not listed and not all(map(is_public, addresses)):
            raise AccessError(f"{host} is not a public address. Start the server with --allow_media_host to use it")
        failure = OSError("no address")
        for address in addresses:
            try:
                opened = socket.create_connection((address, port), timeout=max(self.deadline - time.monotonic(), 0.01))
            except OSError as error:
                failure = error
                continue
            self.sockets.append(opened.dup())  # TLS takes over the original.
            return opened
        raise failure

    def hang_up(self) -> None:
        for opened in self.sockets:
            with contextlib.suppress(OSError), opened:
                opened.shutdown(socket.SHUT_RDWR)


def fetch(url: str, *, allowed_hosts: Collection[str] | None) -> bytes:
    """With `allowed_hosts` None any address will do; otherwise public addresses and those hosts only."""
    connector = _Connector(allowed_hosts)
    opener = urllib.request.OpenerDirector()
    opener.addheaders = [("User-Agent", "multi-token")]
    opener.add_handler(connector)
    if allowed_hosts is None:
        opener.add_handler(urllib.request.ProxyHandler())
    # A socket's timeout restarts with every byte, so only a timer stops a sender that drips.
    timer = threading.Timer(limits.MAX_URL_SECONDS, connector.hang_up)
    timer.start()
    try:
        content = _follow(opener, url)
    except (OSError, ValueError, OverflowError, http.client.HTTPException) as error:
        if time.monotonic() < connector.deadline:
            raise InputError(f"the download failed: {summary(error)}") from error
    finally:
        timer.cancel()
        connector.hang_up()
    if time.monotonic() >= connector.deadline:
        raise InputError(f"the download took more than {limits.MAX_URL_SECONDS:g} seconds")
    return content


def _follow(opener: urllib.request.OpenerDirector, url: str) -> bytes:
    for _ in range(limits.MAX_REDIRECTS + 1):
        if urlsplit(url).scheme not in ("http", "https"):
            raise AccessError("only http and https URLs are followed")
        with opener.open(quote(url, safe="%/:=&?~#+!$,;'@()*[]")) as response:
            if response.status in (301, 302, 303, 307, 308) and response.headers.get("Location"):
                url = urljoin(url, response.headers["Location"])
                continue
            if response.status != 200:
                raise InputError(f"the download failed with HTTP status {response.status}")
            limits.enforce(response.length or 0, limits.MAX_URL_BYTES, "bytes")
            content = bytearray()
            while block := response.read(1 << 16):
                content += block
                limits.enforce(len(content), limits.MAX_URL_BYTES, "bytes or more")
            if response.length:
                raise InputError("the download broke off before its end")
            return bytes(content)
    raise InputError(f"the download was redirected more than {limits.MAX_REDIRECTS} times")


def read_data_uri(uri: str) -> bytes:
    header, comma, payload = uri.partition(",")
    if not comma:
        raise InputError("a data: URI needs a comma before its content")
    limits.enforce(len(payload) * 3 // 4, limits.MAX_BYTES, "bytes")
    if "%" in payload:
        limits.enforce(payload.count("%"), limits.MAX_ESCAPES, "escapes, where base64 would need none")
    try:
        return _from_base64(unquote(payload)) if header.lower().endswith(";base64") else unquote_to_bytes(payload)
    except ValueError as error:
        raise InputError("the data: URI is not valid base64") from error


def _from_base64(text: str) -> bytes:
    """In either alphabet, padded or not. A slice at a time, since decoding stops a server's other threads."""
    content, rest = io.BytesIO(), b""
    for start in range(0, len(text), _SLICE):
        digits = rest + text[start : start + _SLICE].encode().translate(_AS_STANDARD_BASE64, string.whitespace.encode())
        unpadded, padding, after = digits.partition(b"=")
        if after.strip(b"="):
            raise ValueError("There are digits after the padding.")
        whole = len(unpadded) // 4 * 4
        content.write(base64.b64decode(unpadded[:whole], validate=True))
        rest = unpadded[whole:] + padding
    rest = rest.rstrip(b"=")
    content.write(base64.b64decode(rest + b"=" * (-len(rest) % 4), validate=True))
    return content.getvalue()

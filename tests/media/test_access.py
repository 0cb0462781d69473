"""What a request may make the server read. Every address here is a mock of the test's own, or is never dialled."""

import time

import pytest
from serving_tools import mock_server

from multi_token.errors import AccessError, InputError, TooLargeError
from multi_token.media import limits
from multi_token.media.source import Access
from multi_token.media.urls import is_public


def test_the_address_rule():
    private = (
        "127.0.0.1 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1 0.0.0.0 224.0.0.1 :: ::1 fe80::1 fd00::1"
    )
    wrapped = "::ffff:10.0.0.1 64:ff9b::7f00:1 2002:7f00:1:: ::7f00:1 fec0::1"
    assert not [address for address in f"{private} {wrapped}".split() if is_public(address)]
    assert all(map(is_public, ["8.8.8.8", "2606:4700::1111", "::ffff:8.8.8.8"]))


def allowing(*mocks):
    return Access(trusted=False, allowed_hosts=frozenset(mock.address for mock in mocks))


def test_a_private_url_is_refused_before_any_request_also_after_a_redirect():
    with (
        mock_server(lambda request: request.reply(200, b"content")) as second,
        mock_server(lambda request: request.reply(302, Location=second.url)) as first,
    ):
        for url in (first.url, first.url.replace("127.0.0.1", "localhost")):
            with pytest.raises(AccessError, match="--allow_media_host"):
                allowing().read(url)
        assert not first.seen
        with pytest.raises(AccessError):
            allowing(first).read(first.url)
        assert (len(first.seen), second.seen) == (1, [])
        assert allowing(first, second).read(first.url) == Access().read(first.url) == b"content"


def drip(request):
    for byte in b"HTTP/1.1 200 OK\r\nX: " + b"x" * 100:
        request.wfile.write(bytes([byte]))
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("respond", "error", "message"),
    [
        (drip, InputError, "more than 0.5 seconds"),
        (lambda request: request.reply(200, b"x" * 2_000), TooLargeError, "limit"),
        (lambda request: request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + b"x" * 200_000), TooLargeError, "limit"),
        (lambda request: request.reply(200, b"x", **{"Content-Length": 9}), InputError, "broke off"),
        (lambda request: request.reply(302, Location="/again"), InputError, "redirected more than"),
        (lambda request: request.reply(302, Location=f"file://{__file__}"), AccessError, "only http"),
        (lambda request: request.reply(404), InputError, "404"),
    ],
)
def test_an_allowed_host_is_still_held_to_the_limits(monkeypatch, respond, error, message):
    monkeypatch.setattr(limits, "MAX_URL_SECONDS", 0.5 if respond is drip else 30)
    monkeypatch.setattr(limits, "MAX_URL_BYTES", 1_000)
    with mock_server(respond) as mock, pytest.raises(error, match=message):
        allowing(mock).read(mock.url)


def test_files_come_only_from_the_media_root(tmp_path):
    for name in ("media", "media2"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    (tmp_path / "media/link").symlink_to(tmp_path / "media2/file")
    access = Access(tmp_path / "media", trusted=False)
    assert access.read("file") == access.read(str(tmp_path / "media/file")) == b"media"
    outside = tmp_path / "media2/file"
    for item in ("link", "../media2/file", "../media2/missing", str(outside), outside.as_uri(), {"path": str(outside)}):
        with pytest.raises(AccessError, match="outside"):
            access.read(item)
    with pytest.raises(AccessError, match="--media_root"):
        Access(trusted=False).read(str(outside))

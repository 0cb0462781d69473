"""What the tests of row forms and of containers share."""

import json

import tiny

import multi_token


def put(contents):
    for name, content in contents.items():
        (path := tiny.Path(name)).parent.mkdir(parents=True, exist_ok=True)
        content = "".join(json.dumps(row) + "\n" for row in content) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def report_of(model, rows, **flags):
    return multi_token.check_data(model, rows, **flags)[0]


def damaged(content, chooser):
    altered = bytearray(content[: chooser.randrange(len(content))] if chooser.random() < 0.4 else content)
    for _ in range(chooser.randint(0, 6) if altered else 0):
        altered[chooser.randrange(min(len(altered), chooser.choice([64, 10**9])))] = chooser.randrange(256)
    return bytes(altered)

"""Plain HTTP requests to a `forge serve` that a test started."""

import http.client
import json
from typing import NamedTuple


class Response(NamedTuple):
    status: int
    headers: object
    text: str

    @property
    def json(self):
        return json.loads(self.text)


def connect(gateway):
    return http.client.HTTPConnection(gateway.url.removeprefix("http://"), timeout=60)


def send(gateway, path, body=None, headers=None):
    connection = connect(gateway)
    try:
        data = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read().decode())
    finally:
        connection.close()

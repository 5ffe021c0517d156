"""A real server on a free loopback port, in a thread of the test's process."""

import base64
import json
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from diptych.serving.config import ServeOptions
from diptych.serving.serve import bound, server_for
from tests.runs import EXACT


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def send(self, path, body=None, **headers):
        """The status, the headers and the content."""
        content = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json"} | {name.title(): one for name, one in headers.items()}
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, content, headers)
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def __call__(self, path, body=None, status=200, **headers):
        """The answer, or an error's message."""
        found, _, content = self.send(path, body, **headers)
        assert found == status, content
        return json.loads(content) if status == 200 else json.loads(content)["error"]["message"]


@contextmanager
def serving(*names, **options):
    settings = ServeOptions.parse(EXACT | {"port": 0} | options).with_token()
    with closing(bound(settings)) as listener:
        server = server_for(list(map(str, names)), settings)
        thread = threading.Thread(target=server.run, args=([listener],))
        client = Client(listener.getsockname()[1])
        thread.start()
        try:
            while thread.is_alive() and not server.started:
                time.sleep(0.01)
            yield client
        finally:
            server.should_exit = True
            thread.join()


def encoded(path):
    return base64.b64encode(Path(path).read_bytes()).decode()

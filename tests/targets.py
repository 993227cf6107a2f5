"""A webhook and a mail server on loopback, which keep what they are sent, and a look into MLflow's database."""

import json
import socket
import sqlite3
import threading
from contextlib import closing, contextmanager
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Webhook(ThreadingHTTPServer):
    """It answers with `status`, once `is_open` is set. `accepted` has the requests that it answered with 200."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.status = f"http://127.0.0.1:{self.server_port}", 200
        self.seen, self.accepted, self.is_open = [], [], threading.Event()
        self.is_open.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def events(self, path=None):
        return [event for each in self.accepted if path in (None, each.path) for event in each.body["events"]]

    def close(self):
        self.is_open.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(request := SimpleNamespace(path=self.path, headers=self.headers, body=body))
        self.server.is_open.wait()
        if (status := self.server.status) == 200:
            self.server.accepted.append(request)
        self._answer(status)

    def do_GET(self):
        self._answer(200)

    def _answer(self, status):
        self.send_response(status)
        self.send_header("Location", "/login")
        self.end_headers()
        self.wfile.write(b"ok")

    def log_message(self, *_):
        pass


@contextmanager
def mail_server():
    """Gives its port and the list of its mails."""
    from aiosmtpd.controller import Controller

    class Handler:
        async def handle_DATA(self, server, session, envelope):
            mails.append((envelope.rcpt_tos, message_from_bytes(envelope.content, policy=policy.default)))
            return "250 OK"

    mails, controller = [], Controller(Handler(), "127.0.0.1", free_port(), server_hostname="localhost")
    controller.start()
    try:
        yield controller.port, mails
    finally:
        controller.stop()


def in_mlflow(database, query):
    """The rows, or none before MLflow has made its tables. Importing its client would cost a test seconds."""
    try:
        with closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as connection:
            return connection.execute(query).fetchall()
    except sqlite3.OperationalError:
        return []

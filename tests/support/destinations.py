"""A real SMTP server and a webhook on loopback, which keep what they are sent."""

import email
import email.policy
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Mailbox:
    def __init__(self):
        self.port = unused_port()
        self.url = f"mailto://127.0.0.1:{self.port}?from=gpus@example.org&to={{user}}@example.org"
        self.mails = []  # The envelope's recipients, and the message.

    async def handle_DATA(self, _server, _session, envelope):
        self.mails.append((envelope.rcpt_tos, email.message_from_bytes(envelope.content, policy=email.policy.default)))
        return "250 OK"


@contextmanager
def smtp_server():
    mailbox = Mailbox()
    server = Controller(mailbox, hostname="127.0.0.1", port=mailbox.port, server_hostname="mail", ready_timeout=30)
    server.start()
    try:
        yield mailbox
    finally:
        server.stop()


class Webhook(ThreadingHTTPServer):
    """It answers with `status`, but only while `answering` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"json://{self.address}/s3cret"
        self.status = 200
        self.answering = threading.Event()
        self.answering.set()
        self.tries = 0
        self.posts = []  # The JSON of each post that it has accepted, with its path.

    @property
    def titles(self):
        return [post["title"].removeprefix("gpuslice: ") for post in self.posts]

    def handle_error(self, *_):
        """A client that has timed out is gone when its answer comes."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hook = self.server
        post = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = hook.status
        hook.tries += 1
        hook.answering.wait()
        if status == 200:
            hook.posts.append(post | {"path": self.path})
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def webhook():
    with Webhook() as hook:
        threading.Thread(target=hook.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hook
        finally:
            hook.answering.set()
            hook.shutdown()

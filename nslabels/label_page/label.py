"""`label`: start the labelling page's server, and stop it again."""

import atexit
import errno
import os
import secrets
import socket
import sys
import threading
import webbrowser
from contextlib import ExitStack, suppress
from html import escape
from typing import Self

from werkzeug.serving import WSGIRequestHandler, make_server

from nslabels.errors import NslabelsError
from nslabels.label_page.held_out import Accuracy
from nslabels.label_page.server import create_app
from nslabels.label_page.session import Session
from nslabels.maintenance.jobs import writing
from nslabels.options.label_page import PORT, LabelOptions
from nslabels.store import Store

_LOOPBACK = "127.0.0.1"


class _QuietHandler(WSGIRequestHandler):
    def log(self, type: str, message: str, *args: object) -> None:
        """Log no request, since each address has the token in it."""


class Labelling:
    """This is a labelling page, which is served at `url` until it is closed. In a notebook it displays its link."""

    def __init__(self, options: LabelOptions) -> None:
        store = Store.open(options.store)
        token = secrets.token_urlsafe(18)
        self._closed = threading.Event()
        with ExitStack() as stack:
            stack.enter_context(writing(store.path))
            listener = stack.enter_context(_listen(options.port))
            self._session = Session(store, options)
            app = create_app(self._session, token)
            self._server = make_server(
                _LOOPBACK, 0, app, threaded=True, request_handler=_QuietHandler, fd=listener.fileno()
            )
            self.url = f"http://{_LOOPBACK}:{listener.getsockname()[1]}/{token}/"
            threading.Thread(target=self._serve, args=(stack.pop_all(),), daemon=True).start()
        atexit.register(self.close)

    def _serve(self, resources: ExitStack) -> None:
        try:
            with resources:
                threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()
                resources.callback(self._server.server_close)
                resources.callback(self._server.shutdown)
                self._session.run()
        finally:
            self._closed.set()

    def wait(self) -> None:
        """Return once Finish is pressed on the page, or the program is interrupted, and close the page."""
        try:
            with suppress(KeyboardInterrupt):
                self._closed.wait()
        finally:
            self.close()
        if self._session.failure:
            raise self._session.failure

    def close(self) -> None:
        """Stop serving the page. A decision that is being saved is saved first."""
        self._session.stop()
        self._closed.wait()
        atexit.unregister(self.close)

    @property
    def labeled(self) -> int:
        """How many images the store has to learn from."""
        return len(self._session.images.labeled())

    @property
    def val(self) -> int:
        return len(self._session.images.with_labels("val"))

    @property
    def accuracy(self) -> Accuracy | None:
        """The accuracy on val of the newest suggestions, if there are any."""
        return self._session.snapshot.accuracy

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Labelling({'closed' if self._closed.is_set() else self.url}, labeled={self.labeled}, val={self.val})"

    def _repr_html_(self) -> str:
        if self._closed.is_set():
            return escape(repr(self))
        return f'<a href="{self.url}" target="_blank" rel="noreferrer">Open the labelling page</a>'


def label(options: LabelOptions) -> Labelling:
    """Serve the page. The features are computed meanwhile, so it can be opened at once."""
    page = Labelling(options)
    if options.browser:  # a browser that runs in the terminal would not return
        threading.Thread(target=webbrowser.open, args=(page.url,), daemon=True).start()
    if options.wait:
        print(f"Label at {page.url}", file=sys.stderr, flush=True)  # the caller has no other way to learn it
        page.wait()
    return page


def _listen(port: int | None) -> socket.socket:
    """Open the port. The default is fixed because a browser keeps unsaved decisions by port."""
    try:
        return socket.create_server((_LOOPBACK, PORT if port is None else port))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listen(0)
        raise NslabelsError(
            f"Can't listen on port {port}: {os.strerror(error.errno or 0)}. Name another --port."
        ) from None

"""The labelling page's routes, and the checks that keep other sites and other users of the machine out."""

import secrets
from typing import Any

from flask import Flask, Response, abort, jsonify, request
from werkzeug.exceptions import HTTPException

from nslabels.errors import NslabelsError, first_line, redacted, require
from nslabels.inspection.gallery import templates
from nslabels.label_page import content, saving
from nslabels.label_page.session import Session

_MAX_REQUEST = 4 << 20  # bytes
_WRONG_ADDRESS = "This address is not the one that `nslabels label` printed when it was last started."


def create_app(session: Session, token: str) -> Flask:
    """Return the application, all of whose routes are below `/TOKEN/`."""
    app = Flask(__name__, static_folder=None)
    # Any port will do, since an SSH tunnel may have another. Any other name could be a site that points here.
    app.config.update(TRUSTED_HOSTS=["127.0.0.1", "localhost"], MAX_CONTENT_LENGTH=_MAX_REQUEST)
    nonce = secrets.token_urlsafe(18)
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )

    @app.before_request
    def check_caller() -> None:
        if not secrets.compare_digest(request.path.split("/")[1].encode(), token.encode()):
            abort(403, _WRONG_ADDRESS)
        if request.origin not in (None, f"http://{request.host}"):
            abort(403, "Only the labelling page itself may make this request.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.setdefault("Cache-Control", "no-store")
        response.headers["Content-Security-Policy"] = policy
        response.headers["Cross-Origin-Resource-Policy"] = "same-origin"
        response.headers["Referrer-Policy"] = "same-origin"
        response.headers["X-Content-Type-Options"] = "nosniff"
        return response

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> Response:
        return Response(error.description, error.code, mimetype="text/plain")

    @app.errorhandler(NslabelsError)
    def explain(error: NslabelsError) -> Response:
        return Response(redacted(str(error)).encode(errors="replace"), 400, mimetype="text/plain")

    @app.errorhandler(OSError)
    def report(error: OSError) -> Response:
        return Response(first_line(error), 500, mimetype="text/plain")

    @app.get(f"/{token}/")
    def page() -> str:
        store = session.store
        template = templates("nslabels.label_page").get_template("label.html")
        return template.render(
            nonce=nonce, name=store.path.rpartition("/")[2], store=f"{store.header.uuid} {store.path}"
        )

    @app.get(f"/{token}/<any(image, thumbnail):size>/<int:image>")
    def picture(size: str, image: int) -> Response:
        data, media_type = (content.picture if size == "image" else content.thumbnail)(session.images, image)
        # An id always stands for the same content.
        return Response(data, mimetype=media_type, headers={"Cache-Control": "private, max-age=86400, immutable"})

    @app.post(f"/{token}/state")
    def state() -> Response:
        return jsonify(content.state(session, _ids("ids")))

    @app.post(f"/{token}/history")
    def history() -> Response:
        return jsonify(content.history(session))

    @app.post(f"/{token}/grid")
    def grid() -> Response:
        return jsonify(content.grid(session, str(_body().get("kind")), str(_body().get("value")), _ids("seen")))

    @app.post(f"/{token}/decide")
    def decide() -> Response:
        """Reply only once the decision is committed."""
        body = _body()
        decision = saving.Decision.from_json(body)
        with session.saving() as store:
            if body.get("undo"):
                saving.undo(store, decision)
            else:
                saving.save(store, decision, is_retry=bool(body.get("is_retry")))
        return jsonify({})

    @app.post(f"/{token}/skip")
    def skip() -> Response:
        kept = frozenset() if _body().get("reset") else session.skipped
        session.skip(kept.union(_ids("add")).difference(_ids("remove")))
        return jsonify({})

    @app.post(f"/{token}/finish")
    def finish() -> Response:
        response = jsonify({})
        response.call_on_close(session.stop)
        return response

    return app


def _body() -> dict[str, Any]:
    try:
        body = request.get_json()
    except RecursionError:
        body = None
    require(isinstance(body, dict), "The request must be a JSON object.")
    return dict(body)


def _ids(name: str) -> list[int]:
    return saving.checked_ids(_body().get(name, []))

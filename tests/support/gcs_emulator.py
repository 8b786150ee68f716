"""Runs gcp-storage-emulator with the check that it lacks: the precondition ifGenerationMatch.

Arguments: the port, and a bucket to make.
"""

import http
import sys
import threading

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound


def generation(request, storage):
    found = request.params
    name = found.get("dest_object_id") or found.get("object_id") or request.data["meta"]["name"]
    try:
        return storage.get_file_obj(found["bucket_name"], name)["generation"]
    except NotFound:
        return "0"


def conditional(handler):
    def handle(request, response, storage):
        wanted = request.query.get("ifGenerationMatch")
        if wanted and wanted != [generation(request, storage)]:
            request.data  # noqa: B018 - An unread body would reset the connection.
            response.status = http.HTTPStatus.PRECONDITION_FAILED
        else:
            handler(request, response, storage)

    return handle


if __name__ == "__main__":
    for _, handlers in server.HANDLERS:  # The server takes one request at a time.
        handlers.update({method: conditional(handler) for method, handler in handlers.items()})
    server.create_server("127.0.0.1", int(sys.argv[1]), True, sys.argv[2]).start()
    threading.Event().wait()

"""Keystone's WSGI application, for gunicorn."""

import importlib
import sys


def create() -> object:
    # Keystone would take gunicorn's arguments for its own.
    del sys.argv[1:]
    return importlib.import_module(
        "keystone.server.wsgi"
    ).initialize_public_application()

"""What the OpenStack services that gunicorn runs have in common."""

import importlib

threads = 8
timeout = 120

# oslo.log 5.0 gives logging eventlet's locks if anything has so much as imported eventlet.
# Real threads that meet on one of those never wake.
vars(importlib.import_module("oslo_log.log"))["_fix_eventlet_logging"] = lambda: None

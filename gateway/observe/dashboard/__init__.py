"""The live page at `/dashboard`. Its files in `static/` are served as they are written."""

from gateway.observe.dashboard.routes import Dashboard

__all__ = ["Dashboard"]

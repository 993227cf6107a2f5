"""The scheduler's one HTTP address: the status page, /metrics, /healthz and /readyz. Nothing here changes anything."""

from tacl_daemon.web.site import Site

__all__ = ["Site"]

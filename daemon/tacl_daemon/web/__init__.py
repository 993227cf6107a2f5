"""The scheduler's one HTTP address: the status page, the API, /metrics, /healthz and /readyz."""

from tacl_daemon.web.site import Site

__all__ = ["Site"]

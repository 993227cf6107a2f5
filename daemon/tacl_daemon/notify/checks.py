"""What `tacl doctor` finds out about a target."""

from tacl.config import Config
from tacl.config.notify import url_of
from tacl.errors import TaclError
from tacl_daemon.notify.channel import Channel


def check_target(name: str, config: Config, *, send: bool) -> str:
    """Describe the target, or raise TaclError. Only with `send` is it contacted, and sent a test message."""
    target = config.notify[name]
    if target.team and all(model.team != target.team for model in config.models.values()):
        raise TaclError(f'no model has team = "{target.team}", so it would get nothing; mend its "team"')
    channel = Channel(url_of(name, target))
    found = f"{channel.service_name}, for {', '.join(target.on)}" + f" of team {target.team}" * bool(target.team)
    if not send:
        return f'{found}; "tacl doctor --notify" sends it a test message'
    channel.send(f"{config.namespace}: test message", f"This is notify.{name}: {found}.", config.namespace)
    return f"{found}; it accepted a test message"

"""A recipe is how a model is trained: its command, its parameters and its code. Messages carry only its id."""

# An id is a digest of the command and the parameters, a dot, and a digest of the code. The second digest is empty on a
# machine that does not have the code, and the whole id is empty if its tacl.toml has no command for the model.


def difference(one: str, other: str) -> str | None:
    """Name the part in which two recipes are known to differ. A part that either side lacks is not compared."""
    for name, own, theirs in zip(("command or params", "code"), one.split("."), other.split("."), strict=False):
        if own and theirs and own != theirs:
            return name
    return None

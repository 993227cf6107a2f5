from operate.conftest import tacl  # noqa: F401
from projects import project  # noqa: F401

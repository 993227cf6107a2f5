from operate.conftest import browser, page, photograph, site, tacl  # noqa: F401
from projects import project  # noqa: F401

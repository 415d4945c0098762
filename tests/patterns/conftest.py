from passes.conftest import rewritten  # noqa: F401
